"""Ranks that are always late among their peers, and stages that are heavier than the others."""

import math
from collections.abc import Sequence
from statistics import fmean, median_low
from typing import NamedTuple

from nccl_exporter.events.pace import Period, Spot
from nccl_exporter.pace.gauges import Gauge, Reading
from nccl_exporter.pace.peers import Peers
from nccl_exporter.pace.trend import LEAST_SLOWDOWN, Ranks, lost_share

# Of a few steps, the same rank can be late in most by chance.
_FEWEST_STEPS, _MANY_STEPS = 6, 15


class Late(NamedTuple):
    ranks: list[int]
    peers: list[int]
    gap: float  # between their own time and their peers'
    loss: float  # that the job would be spared
    heavier: float
    stage: int | None = None


class _Level(NamedTuple):
    """The own time of a rank, or the usual one of several."""

    share: float
    variance: float  # of that share
    before: float | None  # as a share of the present step
    usual_step: float | None  # by single steps
    quick_step: float | None  # nearly all had more


class OwnTimes:
    def __init__(self, ranks: Ranks, gauge: Gauge, slowdown: float) -> None:
        """`slowdown` is against the job's past. Above 1, only what has grown since then counts."""
        self._slowdown, self.is_rough = slowdown, gauge.needs_place and slowdown > 1
        self.levels: dict[int, _Level] = {}
        for number, (_, recent, best) in ranks.items():
            if now := gauge.read(recent):
                then = gauge.read(best) if best else None
                steps = sorted((each.even + each.odd) / 2 / recent.step for each in gauge.by_step(recent))
                variance = _sampling_variance(now) + _variance_of_steps(steps, recent)
                self.levels[number] = _Level(now.share, variance, then and then.share / slowdown, *_quantiles(steps))
        # Of many ranks, some are far out by chance.
        self._standard_errors = math.sqrt(2 * math.log(max(len(self.levels), 2))) + 1.5

    def growths(self) -> dict[int, float]:
        return {rank: each.share - each.before for rank, each in self.levels.items() if each.before is not None}

    def error_of_growth(self) -> float:
        """Of the mean of `growths`."""
        return math.sqrt(2 * fmean(each.variance for each in self.levels.values()) / len(self.levels))

    def late_ranks(self, groups: Sequence[Peers]) -> Late | None:
        found = []
        for group in groups:
            levels = {rank: self.levels[rank] for rank in group.ranks if rank in self.levels}
            if len(levels) > 1:
                usual = _usual(list(levels.values()))
                late = [rank for rank, level in levels.items() if self._stands_out(level, usual)]
                if late:
                    gap = max(levels[rank].share for rank in late) - usual.share
                    peers = sorted(levels.keys() - late)
                    # In a pipeline some of the gap fills idle time, so the loss is against an even share of the work.
                    loss = gap if len(groups) == 1 else gap * (1 - len(late) / len(self.levels))
                    found.append(Late(late, peers, gap, loss, gap / max(usual.share, 0.01), group.stage))
        worst = max(found, key=lambda each: each.gap, default=None)
        return worst and worst._replace(ranks=sorted(rank for each in found for rank in each.ranks))

    def heavy_stage(self, groups: Sequence[Peers]) -> Late | None:
        """A rank whose stage is not known counts as one, but only if it has grown."""
        stages = [
            (_usual([self.levels[rank] for rank in seen]), Peers(seen, group.stage))
            for group in groups
            if (seen := [rank for rank in group.ranks if rank in self.levels])
            and (group.stage is not None or self._slowdown > 1)
        ]
        if len(stages) < 2:
            return None
        usual = _usual([level for level, _ in stages])
        heavy = [(level, group) for level, group in stages if self._stands_out(level, usual)]
        if not heavy:
            return None
        level, group = max(heavy, key=lambda each: each[0].share)
        others = [rank for _, other in stages if other is not group for rank in other.ranks]
        gap, loss = level.share - usual.share, level.share - fmean(each.share for each, _ in stages)
        return Late(group.ranks, others, gap, loss, gap / max(usual.share, 0.01), group.stage)

    def _stands_out(self, level: _Level, usual: _Level) -> bool:
        gap = level.share - usual.share
        if self.is_rough:
            # It misses part of each idle time, and only backs up what the profile shows.
            least = max(lost_share(self._slowdown) / 4, 2.5 * math.sqrt(1.5 * level.variance))
            return level.before is not None and level.share - level.before >= least and gap >= least / 2
        if self._slowdown > 1:
            least = lost_share(self._slowdown) / 2
            if level.before is None or usual.before is None or gap < least:
                return False
            if min(level.share - level.before, gap - (level.before - usual.before)) < least:
                return False
        elif gap < lost_share(LEAST_SLOWDOWN):
            return False
        if (
            level.quick_step is not None
            and usual.usual_step is not None
            and level.quick_step - usual.usual_step > gap / 2
        ):
            return True
        return gap >= self._standard_errors * math.sqrt(level.variance + usual.variance)


def _sampling_variance(reading: Reading) -> float:
    share = min(max(reading.share, 0.03), 0.97)
    return share * (1 - share) / max(reading.samples, 1)


def _variance_of_steps(measured: Sequence[float], period: Period[Spot]) -> float:
    steps = period.seconds / period.step
    if len(measured) < _FEWEST_STEPS:
        return 0 if steps >= 2 * _MANY_STEPS else math.inf
    mean = fmean(measured)
    spread = sum((each - mean) ** 2 for each in measured) / (len(measured) - 1)
    # Few steps also give a poor idea of their spread.
    return spread / max(steps - _FEWEST_STEPS + 1, 1)


def _quantiles(steps: Sequence[float]) -> tuple[float | None, float | None]:
    if len(steps) <= _FEWEST_STEPS:
        return None, None
    return steps[len(steps) // 2], steps[len(steps) // 5 if len(steps) >= _MANY_STEPS else 0]


def _usual(levels: Sequence[_Level]) -> _Level:
    """The lower median, so that up to half of them can be late."""

    def of(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return median_low(known) if 2 * len(known) > len(values) else None

    return _Level(
        median_low(each.share for each in levels),
        median_low(each.variance for each in levels) / max(len(levels) / 2, 1),
        of([each.before for each in levels]),
        of([each.usual_step for each in levels]),
        of([each.quick_step for each in levels]),
    )
