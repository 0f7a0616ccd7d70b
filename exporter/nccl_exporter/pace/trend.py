"""Whether a job has become slower than it was."""

from collections import Counter
from collections.abc import Collection, Mapping
from statistics import median
from typing import NamedTuple

from nccl_exporter.events.pace import Activity, Period, RankPace, Spot

LEAST_SLOWDOWN = 1.1
# Even its quicker steps must be this much longer, or the delay came and went.
_LEAST_SUSTAINED = 1.04
_STANDARD_ERRORS = 4
ASIDES = (Activity.CHECKPOINT, Activity.COMPILE, Activity.EVALUATION)
_INPUTS = (Activity.INPUT, Activity.FEEDING)


class Periods(NamedTuple):
    """A rank's, if it has been measured for long enough."""

    pace: RankPace
    recent: Period[Spot]
    best: Period[Spot] | None


Ranks = Mapping[int, Periods]


def share_of(period: Period[Spot], activities: Collection[Activity]) -> float:
    return sum(share for spot, share in zip(period.spots, period.shares, strict=True) if spot.activity in activities)


def lost_share(slowdown: float) -> float:
    return 1 - 1 / slowdown


def slowdown_since_best(ranks: Ranks) -> float | None:
    """1 unless it is clear and lasts. None if the job has no past to be compared with."""
    pasts = [(each.recent, each.best) for each in ranks.values() if each.best]
    if 2 * len(pasts) <= len(ranks):
        return None
    slowdown = median(recent.step / best.step for recent, best in pasts)
    noise = median(each.pace.noise for each in ranks.values())
    if slowdown < max(LEAST_SLOWDOWN, 1 + _STANDARD_ERRORS * noise):
        return 1
    if median(recent.quick_step / best.step for recent, best in pasts) < _LEAST_SUSTAINED:
        return 1
    has_steps = any(each.pace.steps for each in ranks.values())
    if not has_steps and (follows_its_input(ranks) or median(_kept_work(*each) for each in pasts) < 0.3):
        return 1
    return slowdown


def follows_its_input(ranks: Ranks) -> bool:
    """A server's collectives come as its requests do."""
    return any(share_of(each.recent, _INPUTS) > 0.02 for each in ranks.values() if not each.pace.steps)


def _kept_work(recent: Period[Spot], best: Period[Spot]) -> float:
    """How much of what it did then it still does. A job that has gone on to other work has not slowed down."""
    now: Counter[str] = Counter()
    then: Counter[str] = Counter()
    for seconds, period in ((now, recent), (then, best)):
        for spot, share in zip(period.spots, period.shares, strict=True):
            seconds[spot.line] += share * period.step  # type: ignore[assignment]
    return (now & then).total() / best.step


def is_due_to_asides(ranks: Ranks, slowdown: float) -> bool:
    """Whether checkpoints, evaluation, compiling or a wait for rollouts, on any rank, make up most of the loss."""
    excused = (*ASIDES, Activity.FEEDING)
    return any(
        share_of(each.recent, excused) - share_of(each.best, excused) / slowdown >= lost_share(slowdown) / 2
        for each in ranks.values()
        if each.best
    )
