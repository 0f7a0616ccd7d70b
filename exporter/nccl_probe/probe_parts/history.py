"""The rank's past in slices of whole steps: the latest ones, and some from when it ran at its best."""

from __future__ import annotations

import math
from collections import deque
from typing import Sequence

from .activities import Spot
from .own_time import OwnTime

SLICE_SECONDS = 5.0
_RECENT_SECONDS, _FEWEST_RECENT, _MOST_RECENT = 80.0, 8, 16
_FEWEST_IN_BEST, _MOST_IN_BEST = 6, 32
_POINTS_KEPT = 120
# Steps this much longer than those around them held a checkpoint, an evaluation or the like.
_INTERRUPTED = 1.5
_ALIKE = 0.05
# By then, longer steps are the job's new normal: its batches may have grown on purpose.
_BEST_LASTS = 6 * 3600.0
_MOST_SPOTS = 256


class Slice:
    def __init__(self, began: float) -> None:
        self.began = self.ended = began
        self.steps = self.samples = self.calls = 0
        self.recorded_seconds: float | None = None  # in communication, by the recorder
        self.spots: dict[Spot, float] = {}
        self.worker_looks: list[bool] = []  # whether the one looked at was busy
        self.own_times: list[OwnTime] = []
        self.gpu_waits: dict[int, float] = {}  # by step: how long its operations ran

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps

    def add(self, spot: Spot, seconds: float) -> None:
        if len(self.spots) >= _MOST_SPOTS and spot not in self.spots:
            spot = spot[0], ()
        self.spots[spot] = self.spots.get(spot, 0) + seconds


def _median(values: Sequence[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]


def mean_step(slices: Sequence[Slice]) -> float:
    return sum(each.seconds for each in slices) / sum(each.steps for each in slices)


def _uninterrupted(slices: Sequence[Slice]) -> list[Slice]:
    usual = _median([each.step_seconds for each in slices])
    return [each for each in slices if each.step_seconds <= _INTERRUPTED * usual]


class History:
    def __init__(self) -> None:
        self.slices: deque[Slice] = deque(maxlen=_MOST_RECENT)
        self.points: deque[tuple[float, float]] = deque(maxlen=_POINTS_KEPT)  # each slice's end and step time
        self.best: list[Slice] = []
        self.at_best_until = 0.0
        self.noise = 0.0  # how much one slice's step time differs from the usual, as a ratio
        self._changes: deque[float] = deque(maxlen=_POINTS_KEPT)

    def usual_step(self) -> float:
        return _median([seconds for _, seconds in list(self.points)[-3:]]) if self.points else 0

    def recent(self) -> list[Slice]:
        wanted = round(_RECENT_SECONDS / _median([each.seconds for each in self.slices]))
        return _uninterrupted(list(self.slices)[-max(wanted, _FEWEST_RECENT) :])

    def add(self, newest: Slice) -> None:
        if self.slices:
            self._changes.append(abs(math.log(newest.step_seconds / self.slices[-1].step_seconds)))
            self.noise = _median(self._changes)
        self.slices.append(newest)
        self.points.append((newest.ended, newest.step_seconds))
        if len(self.slices) >= _FEWEST_IN_BEST:
            self._keep_best(_uninterrupted(list(self.slices)[-_FEWEST_IN_BEST:]))
        good = mean_step(self.best) * (1 + _ALIKE) if self.best else math.inf
        if all(each.step_seconds <= good for each in list(self.slices)[-2:]):
            self.at_best_until = newest.ended

    def _keep_best(self, latest: list[Slice]) -> None:
        """The best is a usual good time, and no lucky one: only a clear gain replaces it."""
        margin = max(_ALIKE, 3 * self.noise / math.sqrt(len(latest)))
        ratio = mean_step(latest) / mean_step(self.best) if self.best else 0
        if not self.best or ratio < 1 - margin or latest[-1].ended - self.at_best_until > _BEST_LASTS:
            self.best, self.at_best_until = latest, latest[-1].ended
        elif ratio <= 1 + margin and len(self.best) < _MOST_IN_BEST:
            # The newest slices wait, as a slowdown may have just begun in them.
            self.best += [each for each in latest[:-2] if each.began > self.best[-1].began]
