"""The rules of blame, in their order."""

from collections.abc import Callable

from msgspec.structs import replace

from nccl_exporter.blame import alone, calls, faults, halted, hardware, hearsay, left_behind
from nccl_exporter.blame.evidence import JobEvidence
from nccl_exporter.blame.verdict import Reason, Verdict
from nccl_exporter.events.logs import Cause

Rule = Callable[[JobEvidence], Verdict | None]


def _halted_or_answered(job: JobEvidence) -> Verdict | None:
    """Two ranks can halt at once, and only one of them leave a dump."""
    verdict = halted.halted_rank(job)
    if verdict and verdict.suspects and (more := hearsay.did_not_wait(job)) and more.reason is Reason.BEHIND:
        return replace(verdict, suspects=tuple({*verdict.suspects, *more.suspects}))
    return verdict


_OF_WAITING: tuple[Rule, ...] = (
    _halted_or_answered,
    hearsay.outvoted,
    calls.odd_call,
    hearsay.accused_of_lateness,
    left_behind.left_behind,
    alone.gpu_not_started,
    hardware.broken_node,
    alone.computing,
    alone.alone_halted,
    alone.late_start,
    hearsay.did_not_wait,
    calls.cycle,
)
# These failures are the waiting itself, and say nothing of its reason.
_RULES_BY_FAILURE: dict[Cause, tuple[Rule, ...]] = {
    Cause.NONE: _OF_WAITING,
    Cause.COLLECTIVE_TIMEOUT: _OF_WAITING,
    Cause.COLLECTIVE_MISMATCH: _OF_WAITING,
    Cause.WATCHDOG_HANG: _OF_WAITING,
    Cause.UNKNOWN: (*_OF_WAITING, faults.own_fault),
    Cause.RENDEZVOUS_FAILURE: (hearsay.accused_of_not_starting,),
}


def judge(job: JobEvidence) -> Verdict:
    """The cost is linear in ranks and groups."""
    if job.mixes_worlds:
        return Verdict()
    doubted: tuple[int, ...] = ()
    for rule in _RULES_BY_FAILURE.get(job.failure, (faults.own_fault,)):
        verdict = rule(job)
        if verdict is None:
            continue
        if _names_most_of(job, verdict):
            verdict = replace(verdict, suspects=()) if verdict.sides or verdict.node else Verdict()
        if verdict.reason is not Reason.NONE:
            return replace(verdict, suspects=tuple(sorted(verdict.suspects)))
        doubted += verdict.doubted
    return Verdict(doubted=tuple(sorted(doubted)))


def _names_most_of(job: JobEvidence, verdict: Verdict) -> bool:
    # Two devices that failed are still worth naming in what may be a large job.
    is_size_trusted = job.size_is_sure or verdict.reason is not Reason.OWN_FAULT
    return is_size_trusted and len(verdict.suspects) > max(1, job.world_size / 2)
