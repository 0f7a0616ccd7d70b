"""PyTorch's NCCL watchdog and heartbeat monitor: ProcessGroupNCCL.cpp, TraceUtils.h and nccl2/, 1.10 to 2.16."""

import sys
from functools import lru_cache, partial

from nccl_exporter.events.logs import Cause, Fault, Role, SeqNums, Severity, Stage, Timeout, Trait
from nccl_exporter.parsers import prefixes
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import Repeats, Rule, fault, milestone, number, rank_list

# Pastes cut and wrap this, so most fields are optional, but a value counts only if its end is in sight.
# `(?:x|)` means `(?:x)?`, and `re` matches it faster.
_WORK = (
    r"(?: ?SeqNum=(?P<seq>\d{1,18}),|) ?OpType=(?P<op>\w{1,40})[,)]"
    r"(?: ?TensorShape=[\d\[\], ]{0,200},|)(?: ?NumelIn=(?P<numel>\d{1,20}), ?NumelOut=\d{1,20},|)"
    r"(?:[^()]{0,200}?Timeout\(ms\)=(?P<timeout>\d{1,15})\)|)"
)
# A space may have been lost where a paste was wrapped.
_RAN_FOR = r" ran for (?P<elapsed>\d{1,15}) m".replace(" ", " ?")
_COUNTERS = (
    r" (?P<enqueued>-?\d{1,20}),(?: last started (?:NCCL )?work: (?P<started>-?\d{1,20})(?: \(\w{0,40}\))?,)?"
    r" last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})"
).replace(" ", " ?")
_ENQUEUED = " last enqueued (?:NCCL )?work:".replace(" ", " ?") + _COUNTERS
_FAILED_AT = r"(?: sequence id)?: (?P<seq>\d{1,18})(?:,| PG status:)".replace(" ", " ?") + _ENQUEUED


@lru_cache(maxsize=256)
def _read_head(head: bytes, rank: int | None) -> tuple[prefixes.Group, int | None, bool]:
    """The group, the global rank, and whether another message is quoting this one."""
    group = prefixes.group(head)
    # Two ranks that write at once can leave both prefixes before the first message.
    if group.rank not in (None, rank) and f"[rank{group.rank}]:".encode() in head:
        rank = group.rank
    return group, rank, b"exception: " in head or b"what():" in head or b"Error: " in head or b"was: " in head


def _timeout(found: Match, context: Context) -> Timeout:
    where = context.where
    (group, group_rank, in_subgroup), rank, is_reprint = _read_head(context.head, where["rank"])
    seq, op, numel, timeout, elapsed = found.groups()
    # Each field by name: `**where` takes three times as long, and every line of a flood comes here.
    return Timeout(
        line=where["line"],
        time=where["time"],
        clock=where["clock"],
        rank=rank,
        local_rank=where["local_rank"],
        reprint=is_reprint or where["reprint"],
        labelled=where["labelled"],
        group=group,
        group_rank=group_rank,
        in_subgroup=in_subgroup,
        seq=int(seq) if seq else None,
        op=sys.intern(op.decode()),
        timeout_ms=int(timeout) if timeout else None,
        elapsed_ms=int(elapsed) if elapsed else None,
        # A batch of sends and receives has no size, and prints -1 as an unsigned number.
        numel=int(numel) if numel and len(numel) < 19 else None,
    )


def _new_backend_timeout(found: Match, context: Context) -> Timeout | None:
    """nccl2 gives no operation or sequence number. Its time is that of the wait, up to a second over the timeout."""
    if b"[TC]" not in context.head:
        return None
    group = prefixes.group(context.head)
    return Timeout(
        group=group.name,
        group_rank=group.rank,
        in_subgroup=group.is_subgroup,
        timeout_ms=number(found, "timeout"),
        **context.where,
    )


def _counters(found: Match, context: Context) -> SeqNums:
    group = prefixes.group(context.head)
    enqueued, completed = int(found["enqueued"]), int(found["completed"])
    started = int(found["started"] or -1)
    # -1 means none yet. Version 2.3 prints that unsigned, or prints memory that it never set.
    known = 0 <= enqueued < 2**32
    return SeqNums(
        group=group.name,
        group_rank=group.rank,
        in_subgroup=group.is_subgroup,
        failed_seq=number(found, "seq"),
        last_enqueued=enqueued if known else None,
        last_started=started if known and 0 <= started < 2**32 else None,
        last_completed=completed if known and 0 <= completed < 2**32 else None,
        **context.where,
    )


def _timeout_of_the_job(
    context: Context, role: Role, summary: str, *, blames: tuple[int, ...] = (), clears: tuple[int, ...] = ()
) -> Fault:
    """The culprit prints these too, so they say nothing of their printer."""
    context.where["rank"] = context.where["local_rank"] = None
    return Fault(
        cause=Cause.COLLECTIVE_TIMEOUT,
        role=role,
        severity=Severity.FATAL,
        summary=summary,
        blames=blames,
        clears=clears,
        from_trainer=True,
        **context.where,
    )


def _dump_signal(found: Match, context: Context) -> Fault:
    reporter = context.where["rank"] if found["own"] else number(found, "reporter")
    summary = "a rank signalled the others that a collective had timed out"
    return _timeout_of_the_job(context, Role.VICTIM, summary, clears=() if reporter is None else (reporter,))


def _ended_after_dumping(found: Match, context: Context) -> Fault:
    return _timeout_of_the_job(context, Role.VICTIM, "a collective timed out")


def _desync(found: Match, context: Context) -> Fault:
    """The report's ranks are group-local, which the verdict checks before it believes them."""
    lists = context.head[context.head.rfind(b"[") :]
    summary = "the desync report lists ranks that did not join the collective"
    return _timeout_of_the_job(
        context, Role.WITNESS, summary, blames=rank_list(lists) if lists.startswith(b"[") else ()
    )


def _fingerprint(found: Match, context: Context) -> Fault:
    if context.where["rank"] is None:
        context.where["rank"] = int(found["printer"])
    same_numbering = context.where["rank"] == int(found["printer"])
    return Fault(
        cause=Cause.COLLECTIVE_MISMATCH,
        role=Role.WITNESS,
        severity=Severity.ERROR,
        summary="ranks called different collectives, or passed different tensors",
        blames=(int(found["other"]),) if found["other"] and same_numbering else (),
        from_trainer=True,
        **context.where,
    )


_fatal = partial(fault, severity=Severity.FATAL, from_trainer=True)
_stuck = partial(_fatal, cause=Cause.WATCHDOG_HANG, role=Role.WITNESS, summary="the watchdog thread itself got stuck")
_gave_up = partial(_fatal, cause=Cause.COLLECTIVE_TIMEOUT, role=Role.VICTIM, summary="a collective timed out")
_mismatch = partial(fault, cause=Cause.COLLECTIVE_MISMATCH, role=Role.WITNESS, from_trainer=True)
_TAKEN_DOWN = "the watchdog ended the process, after an operation failed or timed out"
_SIGNAL = r"(?: due to a collective timeout)? from {1,2}(?:(?P<own>this local rank)|rank (?P<reporter>\d{1,7}))"

RULES = (
    Rule("collective operation timeout", rf": ?WorkNCCL\({_WORK}(?:{_RAN_FOR}|)", _timeout, repeats=Repeats.COUNT),
    _gave_up("collective operation timeout"),
    Rule("Work WorkNCCL(", _WORK + r"(?P<elapsed>\d)? timed out", _timeout, repeats=Repeats.COUNT),
    Rule("Operation timed out after", r"(?: (?P<timeout>\d{1,15}) ?ms)?", _new_backend_timeout),
    Rule("Timeout at NCCL work", _FAILED_AT, _counters, repeats=Repeats.REPLACE),
    Rule("by watchdog at work", _FAILED_AT, _counters, repeats=Repeats.REPLACE),
    Rule("Last enqueued NCCL work:", _COUNTERS, _counters, repeats=Repeats.REPLACE),
    Rule("Work update periodically:", _ENQUEUED, _counters, repeats=Repeats.REPLACE),
    Rule("Received a dump signal", _SIGNAL, _dump_signal),
    Rule("Received a global dump signal", _SIGNAL, _dump_signal),
    Rule("Received a global timeout", r"(?P<own>\0)?", _dump_signal),
    Rule("Observed flight recorder dump signal", r"(?P<own>\0)?", _dump_signal),
    _gave_up("Aborting process on rank", summary=_TAKEN_DOWN, then=r" \d{1,7} due to timeout", trait=Trait.RUNS_ON),
    _fatal(
        "Aborting process on rank",
        Cause.NCCL_ERROR,
        Role.VICTIM,
        _TAKEN_DOWN,
        then=r" \d{1,7} due to error",
        trait=Trait.RUNS_ON,
    ),
    _gave_up("Timeout at collective: "),
    _gave_up("NCCL timeout in: "),
    _gave_up("NCCL operation timed out"),
    Rule("due to collective timeout or exception", "", _ended_after_dumping),
    Rule("] finished collective #", r"\d{1,18}, but didn't join", _desync),
    Rule("] are the lagging ranks", "", _desync),
    _stuck("watchdog got stuck for"),
    _stuck("Heartbeat monitor timed out"),
    _stuck("due to ProcessGroupNCCL watchdog hang"),
    fault("Could not acquire GIL within", Cause.WATCHDOG_HANG, Role.VICTIM, "the GIL was held", severity=Severity.HINT),
    _gave_up("taking the entire process down", summary=_TAKEN_DOWN),
    _gave_up("Some NCCL operations have failed", summary=_TAKEN_DOWN),
    _fatal("remote error detected from rank", Cause.UNKNOWN, Role.VICTIM, "another rank reported an error"),
    _fatal(
        "NCCL communicator was aborted",
        Cause.NCCL_ERROR,
        Role.VICTIM,
        "the NCCL communicator was aborted",
        then=r"(?: on rank (?P<clears>\d{1,7}))?",
    ),
    Rule(
        "Detected mismatch between collectives",
        r" on ranks\. Rank (?P<printer>\d{1,7}) is running(?:.{0,700}?, but Rank (?P<other>\d{1,7}) is)?",
        _fingerprint,
    ),
    _mismatch("Detected mismatch between collectives", summary="ranks called different collectives"),
    _mismatch("DDP expects same model across all ranks", summary="the ranks built different models"),
    _mismatch("appears not to match s", summary="a parameter differs in shape between ranks"),
    _mismatch("Forward order differs across ranks", summary="FSDP ranks ran their modules in different orders"),
    milestone("ProcessGroupNCCL initializ", Stage.SET_UP, then=r"(?:ation options: size: (?P<world_size>\d{1,7}))?"),
    milestone("process group has NOT been destroyed", Stage.RANK_DONE),
    milestone("destroy_process_group() was not called", Stage.RANK_DONE),
)
