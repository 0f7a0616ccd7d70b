"""Measures the rank's own time in single steps, by looking many times during each.

Quick steps cannot all be afforded. The choice goes by a step's number alone, so every rank measures the same ones.
"""

from __future__ import annotations

from typing import NamedTuple

GOLDEN = 0.6180339887
_LOOKS_PER_STEP = 16
_ONE_STEP_IN = 5.0  # seconds
_QUICKEST_STEP = 0.02


class OwnTime(NamedTuple):
    """By the even looks and by the odd ones. What only one of them shows is the sampling's noise."""

    step: int
    even: float
    odd: float
    garbage: float  # the part of both that went to collecting it


def next_chosen(count: int, usual_step: float) -> int:
    """The golden ratio keeps the choice out of step with any rhythm of the job's, such as ranks that take turns."""
    step = count + 1
    while step * GOLDEN % 1 >= usual_step / _ONE_STEP_IN:
        step += 1
    return step


class StepTimer:
    def __init__(self) -> None:
        self.due = float("inf")  # when it wants its next look
        self._chosen: int | None = None
        self._began: float | None = None  # the chosen step, if it is under way
        self._looked_at = self._garbage_before = self._garbage = 0.0
        self._looks = 0
        self._own, self._seen = [0.0, 0.0], [0.0, 0.0]

    @property
    def is_measuring(self) -> bool:
        return self._began is not None

    def follow(self, count: int, ended: float, usual_step: float, garbage: float, now: float) -> OwnTime | None:
        """`count` steps had ended by `ended`. Returns a measurement once its step is over."""
        measured = None
        if self._began is not None and count != self._chosen:
            if count - 1 == self._chosen and all(self._seen):
                measured = self._result(count, ended - self._began, garbage - self._garbage_before)
            self._began = None
        if usual_step < _QUICKEST_STEP:
            self.due = float("inf")
            return measured
        gap = usual_step / _LOOKS_PER_STEP
        if self._began is None:
            self._choose(count, ended, usual_step, garbage, now)
        if self._began is not None:
            self.due = now + gap * 2 ** min(self._looks // (2 * _LOOKS_PER_STEP), 16)  # The step may never end.
        elif self._chosen is not None:
            expected = ended + (self._chosen - count - 0.2) * usual_step
            self.due = max(expected, now + max(gap, (now - expected) / 8))
        return measured

    def _choose(self, count: int, ended: float, usual_step: float, garbage: float, now: float) -> None:
        if self._chosen is None or count > self._chosen:
            self._chosen = next_chosen(count - 1, usual_step)
        if count != self._chosen:
            return
        if now - ended > usual_step / 4:
            self._chosen = next_chosen(count, usual_step)
            return
        self._began = self._looked_at = ended
        self._garbage_before = self._garbage = garbage
        self._looks, self._own, self._seen = 0, [0.0, 0.0], [0.0, 0.0]

    def note(self, is_own: bool, garbage: float, now: float) -> None:
        seconds, half = max(now - self._looked_at - (garbage - self._garbage), 1e-6), self._looks % 2
        self._seen[half] += seconds
        self._own[half] += seconds if is_own else 0
        self._looked_at, self._garbage = now, garbage
        self._looks += 1

    def _result(self, step: int, seconds: float, garbage: float) -> OwnTime:
        even, odd = (garbage + max(seconds - garbage, 0) * own / seen for own, seen in zip(self._own, self._seen))
        return OwnTime(step, round(even, 4), round(odd, 4), round(garbage, 4))
