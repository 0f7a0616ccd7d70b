"""A period's GPU time, by job or by namespace."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nccl_exporter.events.base import JobKey
from nccl_exporter.goodput.phases import Happening, Phase

_ENOUGH_TO_ADVISE = 3  # failures, and saves


class Intervals(NamedTuple):
    """Seconds of training between two checkpoints."""

    present: float
    best: float


class Total(NamedTuple):
    key: JobKey  # A namespace's has no name.
    gpu_seconds: Mapping[Phase, float]
    happenings: Mapping[Happening, float]

    @property
    def held(self) -> float:
        return sum(self.gpu_seconds.values())

    @property
    def lost(self) -> float:
        return self.held - self.gpu_seconds[Phase.TRAINING]

    @property
    def knows_redone(self) -> bool:
        return not self.happenings[Happening.FAILURE_WITHOUT_STEPS]

    @property
    def largest_loss(self) -> Phase:
        return max((phase for phase in Phase if phase is not Phase.TRAINING), key=self.gpu_seconds.__getitem__)

    def share(self, phase: Phase) -> float:
        return self.gpu_seconds[phase] / self.held

    def intervals(self) -> Intervals | None:
        """Of one job, by Young's formula: the root of twice the cost of a save times the time between failures."""
        saves, failures = self.happenings[Happening.SAVE], self.happenings[Happening.FAILURE]
        gpus = self.happenings[Happening.RANK_SAVE] / (saves or 1)
        if not self.key.name or min(saves, failures) < _ENOUGH_TO_ADVISE or not gpus:
            return None
        trained = (self.gpu_seconds[Phase.TRAINING] + self.gpu_seconds[Phase.REDONE]) / gpus
        cost = self.gpu_seconds[Phase.CHECKPOINTING] / gpus / saves
        return Intervals(trained / saves, math.sqrt(2 * cost * trained / failures)) if trained and cost else None


class Period(NamedTuple):
    """In seconds."""

    asked: float
    covered: float  # back to the earliest that Prometheus holds
    missing: float  # within that
    jobs: list[Total]


def total_of(key: JobKey, gpu_seconds: Mapping[str, float], happenings: Mapping[str, float]) -> Total:
    """A correction of seconds from just before the period can leave a phase a little below 0."""
    phases = {phase: max(gpu_seconds.get(phase, 0), 0) for phase in Phase}
    return Total(key, phases, {happening: max(happenings.get(happening, 0), 0) for happening in Happening})


def added_up(key: JobKey, totals: Iterable[Total]) -> Total:
    gpu_seconds: Counter[str] = Counter()
    happenings: Counter[str] = Counter()
    for total in totals:
        gpu_seconds.update(total.gpu_seconds)
        happenings.update(total.happenings)
    return total_of(key, gpu_seconds, happenings)


def by_namespace(jobs: Iterable[Total]) -> list[Total]:
    grouped = defaultdict(list)
    for job in jobs:
        grouped[JobKey(job.key.namespace, "")].append(job)
    return worst_first(added_up(key, members) for key, members in grouped.items())


def worst_first(totals: Iterable[Total]) -> list[Total]:
    return sorted((total for total in totals if total.held), key=lambda total: (-total.lost, total.key))
