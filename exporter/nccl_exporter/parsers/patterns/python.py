"""Python's tracebacks: any exception that no other table knows is the application's own."""

import re

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Fault, Role, Severity, Trait
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import Repeats, Rule, fault, is_source_code, is_warning, rank_list

_NAME_START = re.compile(rb"(?:[A-Z][A-Za-z0-9]{0,60})?$")
_MODULE_PATH = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_."
# With no traceback above it, an exception counts only where a message begins, and not inside a sentence.
_PROSE = re.compile(rb"[A-Za-z]{2} [a-z]{2}(?!d=)|[a-z] $|INFO|[(\"'=]$")
_MEASURE = re.compile(rb" {0,8}-?(?:\d{1,15}(?:\.\d{1,20}|e-\d)|nan\b|tensor\()(?!\.\d)")
_UNCAUGHT = re.compile(rb"\[rank\d{1,7}\]: $")
_WARNING_OF_AN_ERROR = re.compile(
    rb"(?<!NCCL )\bWARN(?:ING)?\b.{0,300}(?i:fail|error|exception|could ?n.?t|unable|retry)"
)
_OWN_RANK = re.compile(rb"Rank (\d{1,7})(?:: found NaN|, node )")  # Megatron's checks give the global rank
RAY_TRAIN_HEADER = r"\[Rank (\d[\d,]{0,900})(?: Error Snippet)?\]:?\s{0,400}$"
_RAY_TRAIN_HEADER = re.compile(RAY_TRAIN_HEADER.encode())
_FAILED_RANKS = re.compile(rb"ranks:dict_keys\(\[([\d, ]{1,200})\]")
# These are words too, so they count only in a traceback and with a module before them.
_RARE_ENDINGS = ("Failed", "NotFound", "Unsupported")
_BEFORE_A_NAME_IN_CODE = (b", in ", b" = ", b" import ")
_BY_NAME = {
    "KeyboardInterrupt": (Cause.TERMINATED, Role.WITNESS),
    "MemoryError": (Cause.HOST_OOM, Role.ORIGIN),
    "DistBackendError": (Cause.NCCL_ERROR, Role.VICTIM),
    "DistributedOperationException": (Cause.COLLECTIVE_MISMATCH, Role.WITNESS),
    "HorovodInternalError": (Cause.NETWORK_ERROR, Role.VICTIM),
    **dict.fromkeys(("ActorDiedError", "ActorUnavailableError", "RayActorError"), (Cause.PROCESS_KILLED, Role.VICTIM)),
    **dict.fromkeys(
        ("TimeoutError", "CheckpointException", "DeadlockDetectedException"), (Cause.APPLICATION_ERROR, Role.WITNESS)
    ),
    # The other end of a pipe, a queue or a task went first.
    **dict.fromkeys(
        (
            "BrokenPipeError",
            "ConnectionResetError",
            "CancelledError",
            "CalledProcessError",
            "WorkerGroupError",
            "TrainingFailedError",
        ),
        (Cause.APPLICATION_ERROR, Role.VICTIM),
    ),
}


def _announce_harmless(found: Match, context: Context) -> None:
    context.end_traceback()
    context.excused, context.on_warning = True, False


def _announce_thread(found: Match, context: Context) -> None:
    _announce_harmless(found, context)
    context.in_thread = True


def _announce_leaving(found: Match, context: Context) -> None:
    """torchrun logs this and goes on to report how its workers did: elastic/agent/server/api.py, launcher/api.py.

    The store's node has left, or another is still saving. Many nodes print it at once, so in a shared log their
    tracebacks are mixed, and the excuse must outlast the first.
    """
    _announce_harmless(found, context)
    context.is_past_the_workers = True


def _show_harmless(found: Match, context: Context) -> None:
    context.excused = True


def _chain(found: Match, context: Context) -> None:
    context.excused = context.last_was_excused


def _enter_collective(found: Match, context: Context) -> None:
    context.in_collective = True


def _enter_checkpoint(found: Match, context: Context) -> None:
    """Every rank prints the traceback of the one that failed to save or load, and only its first line says so."""
    if not context.in_traceback and b'File "' in context.head and context.where["rank"] not in context.relays:
        context.relay(())


def _note_whose_traceback(found: Match, context: Context, above: bytes) -> None:
    if found["relayed"]:
        context.relay(context.checkpoint_failed_on)
    elif header := _RAY_TRAIN_HEADER.search(above):
        context.relay(rank_list(header[1]))
    else:
        context.relays.pop(context.where["rank"], None)


def _reach_the_top(found: Match, context: Context) -> None:
    """No handler stood in the way, so the warning above was about something else."""
    context.reached_top, context.is_past_the_workers = True, False
    if context.on_warning:
        context.excused = context.on_warning = False


def _traceback(found: Match, context: Context) -> Fault | None:
    # An excuse covers one traceback, even if that ended in an exception with an unusual name.
    context.excused = (context.excused and not context.in_traceback) or is_warning(context.head)
    # `logger.warning(..., exc_info=True)` prints its traceback on the next line. PyTorch marks an uncaught one.
    above = b"" if _UNCAUGHT.search(context.head) else context.line_before(found.start())
    is_logged = not context.excused and bool(_WARNING_OF_AN_ERROR.search(above))
    context.on_warning = is_logged or (context.excused and context.on_warning)
    context.excused = context.excused or is_logged
    context.in_traceback, context.in_collective, context.reached_top = True, False, False
    _note_whose_traceback(found, context, above)
    where = context.where
    # Some loggers prefix only the first line.
    if where["rank"] is not None and b"[rank" not in context.head:
        context.quoted = where["rank"], where["local_rank"], where["reprint"]
    if context.excused:
        return None
    # All there is to go by when the log is cut short, or the exception has an unusual name.
    return Fault(cause=Cause.UNKNOWN, role=Role.VICTIM, severity=Severity.ERROR, summary="printed a traceback", **where)


def _is_metric(before: bytes, message: bytes) -> bool:
    """`MeanAbsoluteError: 0.25`, or that name in the table of a model's layers."""
    return bool(_MEASURE.match(message)) if message else before.rstrip().endswith((b"|", b"\xe2\x94\x82"))


def _trait(name: str, context: Context) -> Trait:
    if name in ("ImportError", "ModuleNotFoundError"):
        return Trait.FAILED_IMPORT
    is_raised_on = context.where["reprint"] or context.where["rank"] in context.relays
    is_uncaught = context.reached_top or b"[rank" in context.head
    # Ray mixes its workers' lines, so another's exception may have ended the traceback.
    has_traceback = context.in_traceback or b" pid=" in context.head
    return Trait.LOGGED if has_traceback and not is_uncaught and not is_raised_on else Trait.NONE


def _exception(ending: str, then: str) -> Rule:
    def build(found: Match, context: Context) -> Fault | None:
        head = context.head
        before = head.rstrip(_MODULE_PATH)
        start = _NAME_START.search(head[len(before) :][-61:])
        name = (start[0].decode() if start else "") + ending
        if (
            before.endswith(_BEFORE_A_NAME_IN_CODE)
            or is_source_code(head)
            or (name == "Error" and not head.endswith(b"."))
        ):
            return None
        if ending in _RARE_ENDINGS and not (context.in_traceback and b"." in head[len(before) :]):
            return None
        is_bare = name == "Exception" and not head.endswith(b"]: ")
        is_sample = b"\\n" in before  # inside a printed string, such as a model's answer
        if not context.in_traceback and (
            is_bare or is_sample or _PROSE.search(before[-80:]) or _is_metric(before, found["message"])
        ):
            return None
        if context.where["rank"] is None and (own := _OWN_RANK.match(found["message"])):
            context.where["rank"] = int(own[1])
        if name == "CheckpointException":
            listed = _FAILED_RANKS.search(found["message"])
            context.checkpoint_failed_on = rank_list(listed[1]) if listed else ()
        cause, role = _BY_NAME.get(name, (Cause.APPLICATION_ERROR, Role.ORIGIN))
        if role is Role.ORIGIN and context.in_collective:
            role = Role.WITNESS
        handled = context.excused or is_warning(before)
        return Fault(
            cause=cause,
            role=Role.VICTIM if handled else role,
            severity=Severity.HINT if handled else Severity.ERROR,
            summary=f"{summaries.RAISED}{name}",
            trait=_trait(name, context),
            message=found["message"].decode(errors="replace").strip(),
            **context.where,
        )

    # The lookahead leaves the message for other rules to search.
    return Rule(ending + then, r"(?=(?P<message>.{0,240}))", build, is_fallback=True)


def _usage(literal: str) -> Rule:
    return fault(literal, Cause.APPLICATION_ERROR, Role.WITNESS, summaries.BAD_COMMAND_LINE)


RULES = (
    Rule("Traceback (most recent call last)", r"(?P<relayed>: \(RANK)?", _traceback),
    Rule('distributed_c10d.py", line', "", _enter_collective),
    Rule("torch/distributed/checkpoint/", "", _enter_checkpoint),
    *(
        Rule(literal, "", build, repeats=Repeats.COUNT)
        for literal, build in (
            ("Exception ignored ", _announce_harmless),
            ("Exception in thread ", _announce_thread),
            ("--- Logging error ---", _announce_harmless),
            ("Error in atexit._run_exitfuncs", _announce_harmless),
            ("A matching Triton is not available", _announce_harmless),
            ("Error waiting on exit barrier", _announce_leaving),
            ("Error shutting down rendezvous handler", _announce_leaving),
            ("in _run_finalizers", _show_harmless),  # multiprocessing, removing its folder from NFS
            (", in <module>", _reach_the_top),
            (", in _bootstrap\n", _reach_the_top),
            ("During handling of the above exception", _chain),
            ("was the direct cause of the following", _chain),
        )
    ),
    *(
        _exception(ending, then)
        for ending in ("Error", "Exception", "KeyboardInterrupt", "StopIteration")
        for then in (": ", ":\n", "\n")
    ),
    *(_exception(ending, ": ") for ending in _RARE_ENDINGS),
    # TensorFlow's import prints this with a newer protobuf, and goes on.
    fault("'MessageFactory' object has no", Cause.UNKNOWN, Role.VICTIM, "protobuf is too new", severity=Severity.HINT),
    _usage(": error: argument "),
    _usage(": error: unrecognized arguments"),
    _usage(": error: the following arguments"),
)
