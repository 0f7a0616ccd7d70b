"""The host: the OOM killer, failed allocations, fatal signals, and DataLoader workers that they end."""

from functools import partial

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Fault, Role, Severity
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import Rule, fault

_fatal = partial(fault, severity=Severity.FATAL)
_oom_kill = partial(_fatal, cause=Cause.HOST_OOM, role=Role.WITNESS, summary="the OOM killer ended a process")
_no_memory = partial(fault, cause=Cause.HOST_OOM, role=Role.ORIGIN, summary="could not allocate host memory")
_crashed = partial(_fatal, cause=Cause.PROCESS_KILLED, role=Role.ORIGIN)
_aborted = partial(_fatal, cause=Cause.PROCESS_KILLED, role=Role.VICTIM, summary="a process aborted")
_loader = partial(fault, cause=Cause.PROCESS_KILLED, role=Role.ORIGIN, from_trainer=True)
_CRASH = "(?P<signal>Segmentation fault|Bus error|Illegal instruction|Floating.point exception)"


def _killed(found: Match, context: Context) -> Fault | None:
    """The shell's report: `Killed` alone, or after the process's number."""
    head = context.head.rstrip()
    if found["command"] and not (b": line " in head and head[-1:].isdigit()):
        return None
    if head[-1:].isalpha() or head.endswith(b"signal:"):
        return None
    return Fault(
        cause=Cause.PROCESS_KILLED,
        role=Role.WITNESS,
        severity=Severity.FATAL,
        summary="a process was killed by SIGKILL",
        **context.where,
    )


RULES = (
    _oom_kill("ut of memory: Kill"),
    _oom_kill("oom-kill", then=r":constraint| event|er: gfp_mask"),
    _oom_kill("oom_kill event"),
    _oom_kill("OOMKilled", then=r"(?![\"']?[:=] ?[Ff]alse)"),
    _oom_kill("Exceeded job memory limit"),
    _no_memory("DefaultCPUAllocator: ", then="can't allocate|not enough"),
    _no_memory("[Errno 12] Cannot allocate memory"),
    _no_memory("std::bad_alloc"),
    _no_memory("ArrayMemoryError"),
    _no_memory("Cannot allocate memory (12)"),
    _loader(
        "is killed by signal: ",
        then="(?P<signal>Killed|Aborted|Segmentation fault|Bus error|Illegal instruction|Floating point exception)",
        summary=summaries.LOADER_KILLED + "{signal}",
    ),
    _loader("is killed by signal: Terminated", role=Role.VICTIM, summary="a DataLoader worker was told to stop"),
    _loader("DataLoader worker (pid", then=r".{1,200}exited unexpectedly", summary="a DataLoader worker died"),
    _loader("Unexpected bus error encountered in worker", summary=summaries.LOADER_KILLED + "Bus error"),
    _loader("DataLoader timed out after", cause=Cause.APPLICATION_ERROR, summary="the DataLoader timed out"),
    _crashed("Fatal Python error: ", then=_CRASH, summary=summaries.CRASHED + "{signal}"),
    _crashed("Caught signal ", then=r"\d{1,2} \(" + _CRASH, summary=summaries.CRASHED + "{signal}"),
    _crashed(
        "Segmentation fault",
        then=r" *(?:\(core dumped\)|\(11\)|$)|  ",
        summary=summaries.CRASHED + "Segmentation fault",
    ),
    _crashed("Bus error", then=r" +\(core dumped\)", summary=summaries.CRASHED + "Bus error"),
    _crashed("Illegal instruction", then=r" +\(core dumped\)", summary=summaries.CRASHED + "Illegal instruction"),
    _crashed(
        "]: segfault at ",
        then=r".{0,120} in lib(?:torch|c10|nccl|cuda)",
        summary=summaries.CRASHED + "Segmentation fault",
    ),
    _crashed("*** SIGSEGV received", summary=summaries.CRASHED + "Segmentation fault"),
    _aborted("Fatal Python error: Aborted"),
    _aborted("*** SIGABRT received"),
    _aborted("double free or corruption"),
    _aborted("free(): invalid "),
    _aborted("Aborted", then=r" +\(core dumped\)"),
    _aborted("terminate called ", then="after throwing|without an active", cause=Cause.UNKNOWN),
    Rule("Killed", r"\s*$|(?P<command> +\S)", _killed),
)
