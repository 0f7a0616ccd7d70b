"""When ranks wait, and that is no hang yet. docs/who-is-named.md has the table; rules/excuses.py mirrors it."""

from collections.abc import Sequence
from enum import StrEnum

from nccl_exporter.blame.evidence import JobEvidence, RankEvidence, Sign, shortest_timeout
from nccl_exporter.blame.kinds import SLOW_STATES
from nccl_exporter.blame.suspicion import Suspicion

# The defaults of the rules' settings. `judge` and goodput cannot read those, and go by these.
ASSUMED_TIMEOUT = 600.0
TIMEOUT_RATIO = 0.5  # of the timeout, after which any wait is a hang
NO_SUSPECT_SECONDS = 100.0  # after which a sure wait is a hang, even if nobody is named
LONGEST_USUAL_TIMEOUT = 1800.0  # gloo's default. A job that sets more expects long waits.
# A scrape and a turn of the rules later, the page is still within 150 s.
FEED_SECONDS = 120.0


class Excuse(StrEnum):
    """The strongest first."""

    DEBUGGER = "debugger"
    INPUT = "input"
    USUAL_WAIT = "usual_wait"


def excuses_of(rank: RankEvidence) -> list[Excuse]:
    """Those that it offers. Whether they hold depends on the other ranks."""
    facts = {Excuse.DEBUGGER: rank.in_debugger, Excuse.INPUT: rank.awaits_input, Excuse.USUAL_WAIT: rank.grace > 0}
    return [excuse for excuse, holds in facts.items() if holds]


def feed_seconds_left(waiters: Sequence[RankEvidence]) -> float:
    """How much longer these may wait for a rank that awaits input: not at all, unless they wait to be fed."""
    if not waiters or not all(rank.waits_to_be_fed for rank in waiters):
        return 0
    timeout = timeout_of(waiters) or ASSUMED_TIMEOUT
    allowed = longest_wait(timeout) if timeout > LONGEST_USUAL_TIMEOUT else min(FEED_SECONDS, longest_wait(timeout))
    return max(allowed - max(rank.stood_still for rank in waiters), 0)


def timeout_of(ranks: Sequence[RankEvidence]) -> float | None:
    """Where no recorder sees their waits, that of the default group stands in."""
    return shortest_timeout(ranks) or min((rank.timeout for rank in ranks if rank.timeout), default=None)


def longest_wait(timeout: float | None) -> float:
    return (timeout or ASSUMED_TIMEOUT) * TIMEOUT_RATIO


def _is_past_half(ranks: Sequence[RankEvidence], timeout: float | None) -> bool:
    return any(rank.stood_still >= longest_wait(timeout) for rank in ranks)


def all_spin_too_long(job: JobEvidence) -> bool:
    """Nothing is recorded, so only time tells a hung graph replay from a long one."""
    is_all = len(job.ranks) > 1 and not job.unseen and all(Sign.SPINNING in rank.signs for rank in job.ranks)
    return is_all and _is_past_half(job.ranks, timeout_of(job.ranks))


def excuse_of_job(job: JobEvidence, found: Suspicion) -> tuple[Excuse, tuple[int, ...]] | None:
    """The strongest that holds, and the ranks that have it."""
    offered: dict[Excuse, list[int]] = {excuse: [] for excuse in Excuse}
    for rank in job.ranks:
        for excuse in excuses_of(rank):
            offered[excuse].append(rank.rank)
    if not any(offered.values()):
        return None
    waiters = [rank for rank in job.ranks if Sign.WAITING in rank.signs]
    has_culprit = any(not excuses_of(rank) and rank.state not in SLOW_STATES for rank in job.select(found.suspects))
    is_hang = has_culprit or bool(found.sides)
    is_overdue = _is_past_half(waiters, shortest_timeout(waiters))
    holds = {
        Excuse.DEBUGGER: True,
        Excuse.INPUT: not is_hang and feed_seconds_left(waiters) > 0,
        Excuse.USUAL_WAIT: not (is_hang or is_overdue) and bool(waiters or found.suspects),
    }
    return next(((each, tuple(sorted(ranks))) for each, ranks in offered.items() if ranks and holds[each]), None)
