"""What a job loses because a different rank is late in each step."""

import math
from collections import defaultdict
from collections.abc import Collection
from statistics import fmean, stdev
from typing import NamedTuple

from nccl_exporter.events.pace import Period, Spot
from nccl_exporter.pace.gauges import Gauge

_FEWEST_STEPS = 6


class Turns(NamedTuple):
    loss: float  # as a share of the period's step
    error: float
    by_garbage: float


def turns_in(periods: Collection[Period[Spot]], gauge: Gauge) -> Turns | None:
    """None if too few steps were measured on most ranks."""
    by_step = defaultdict(list)
    for period in periods:
        if steps := gauge.by_step(period):
            usual_even, usual_odd = sum(each.even for each in steps), sum(each.odd for each in steps)
            usual_even, usual_odd, length = usual_even / len(steps), usual_odd / len(steps), period.step
            for each in steps:
                row = (each.even - usual_even) / length, (each.odd - usual_odd) / length, each.garbage / length
                by_step[each.step].append(row)
    shared = [list(zip(*rows, strict=True)) for rows in by_step.values() if len(rows) > max(len(periods) / 2, 1)]
    if len(shared) < _FEWEST_STEPS:
        return None
    losses = [(_lead(even, odd) + _lead(odd, even)) / 2 for even, odd, _ in shared]
    by_garbage = fmean(_lead(garbage, garbage) for _, _, garbage in shared)
    return Turns(fmean(losses), stdev(losses) / math.sqrt(len(losses)), by_garbage)


def _lead(choosing: tuple[float, ...], measuring: tuple[float, ...]) -> float:
    """One half of the samples picks the latest rank and the other says how late, so that noise adds up to nothing."""
    return measuring[choosing.index(max(choosing))] - fmean(measuring)
