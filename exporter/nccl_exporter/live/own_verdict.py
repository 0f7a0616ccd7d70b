"""What this node makes of a job by itself: `judge` on the ranks that it can see."""

from collections.abc import Container, Sequence

from nccl_exporter.blame import JobEvidence, Reason, Sign, Verdict, first_exits, judge
from nccl_exporter.live.snapshot import RankView, Stall, StallCause

# These wait only if some rank is seen to hold them up.
UNSURE_WAITS = frozenset({Sign.SPINNING, Sign.CONNECTING})

_CAUSES = {
    Reason.MISMATCH: StallCause.MISMATCH,
    Reason.CYCLE: StallCause.CYCLE,
    Reason.GPU_NOT_STARTED: StallCause.GPU_NOT_STARTED,
    Reason.LEFT_BEHIND: StallCause.LEFT_BEHIND,
    Reason.HARDWARE: StallCause.HARDWARE,
    Reason.LATE_START: StallCause.STARTING,
}


def halted_here(evidence: JobEvidence) -> frozenset[int]:
    """The halted ranks that other nodes may be waiting for."""
    first = {rank.rank for rank in first_exits(evidence.ranks)}
    return frozenset(
        rank.rank for rank in evidence.ranks if rank.shows(Sign.HALTED) and (not rank.exit or rank.rank in first)
    )


def own_verdict(evidence: JobEvidence, ranks: Sequence[RankView]) -> Stall | None:
    verdict = judge(evidence)
    waiting = [rank for rank in ranks if Sign.WAITING in rank.signs]
    if not waiting and verdict.suspects:
        waiting = [rank for rank in ranks if rank.signs & UNSURE_WAITS]
    if not waiting:
        return None
    return Stall(
        since=min(rank.quiet_since or rank.started for rank in waiting),
        cause=stall_cause(verdict, {rank.state for rank in ranks if rank.rank in verdict.suspects}),
        verdict=verdict,
        timeout=shortest_timeout(waiting),
    )


def stall_cause(verdict: Verdict, states_of_suspects: Container[str]) -> StallCause:
    by_state = (each for each in StallCause if each in states_of_suspects)
    return _CAUSES.get(verdict.reason) or next(by_state, StallCause.UNKNOWN)


def shortest_timeout(ranks: Sequence[RankView]) -> float | None:
    return min((wait.timeout for rank in ranks for wait in rank.waits if wait.timeout), default=None)
