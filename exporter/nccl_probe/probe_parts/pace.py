"""Follows the rank's pace: its steps, what its training thread does, and its own time. The time is an argument."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from .account import Account
from .activities import Spot, spot_of
from .history import SLICE_SECONDS, History, Slice
from .hooks import Hooks
from .host import Host
from .own_time import GOLDEN, StepTimer
from .pipeline import place_in_pipeline
from .profiles import describe_history
from .settings import Settings
from .wire import MAX_PACE_BYTES
from .workers import Workers
from .world import World

_SAMPLE_EVERY, _SAMPLES_TO_A_WORKER = 0.25, 4
# Collectives that go on for this long with no step are no evaluation. The optimizer may be in a CUDA graph.
_STEPS_LAST, _STEPS_MISSED = 1800.0, 20
_WARM_UP_STEPS, _WARM_UP_LASTS = 16, 60.0  # before such a graph is captured
_GOLDEN_PARTS = (1 / (4 + GOLDEN), 1 - GOLDEN, GOLDEN, 1 - 1 / (4 + GOLDEN))  # No simple fraction is near these.
_NOT_OWN = ("communication", "call", "feeding")
_EXPORTED_AS = {"input": "data", "feeding": "data", "evaluation": "other", "call": "other"}


class Sample(NamedTuple):
    """What the account takes from one of the pace's."""

    activity: str
    sees_steps: bool


class Attempt:
    """What the probe's main thread tells this one, of one default group."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.account = Account()
        self.recorded_seconds = self.recorded_share = 0.0  # in communication
        self.is_recorded = False

    def note_communication(self, share: float | None, seconds: float) -> None:
        self.recorded_share, self.is_recorded = share or 0, share is not None
        self.recorded_seconds += self.recorded_share * seconds


class Pace:
    def __init__(self, host: Host, settings: Settings, hooks: Hooks) -> None:
        self._host, self._settings, self._hooks = host, settings, hooks
        self.wall_ahead = 0.0  # the Unix time less the monotonic
        self.failure: str | None = None
        self.attempt: Attempt | None = None
        self.sample: Sample | None = None  # if the latest look took one
        self._seconds = dict.fromkeys(("data", "checkpoint", "compile", "gc", "communication", "other"), 0.0)
        self.encoded = "null"
        self._meaning: object = None  # of a step. The history holds only while it stays the same.
        self._history, self._timer = History(), StepTimer()
        self._open: Slice | None = None
        self._count = self._count_at_open = self._calls_at_open = 0
        self._ended = self._recorded_at_open = self._garbage = 0.0
        self._sampled_at = self._sample_due = self._looked_at = 0.0
        self._spans: object = None
        self._workers, self._samples = Workers(), 0

    def totals(self) -> dict[str, float]:
        return {} if self.failure else {name: round(seconds, 2) for name, seconds in self._seconds.items()}

    def look(self, now: float) -> float:
        """Returns when it wants its next look."""
        attempt, self.sample = self.attempt, None
        if attempt is None or not attempt.world.is_current():
            self._sampled_at = self._looked_at = now
            return now + _SAMPLE_EVERY
        self._count_steps(attempt, now)
        garbage, usual = self._hooks.garbage.seconds(), self._history.usual_step()
        measured = self._timer.follow(self._count, self._ended, usual, garbage, now)
        if measured and self._open:
            self._open.own_times.append(measured)
        is_due = now >= self._sample_due
        if is_due or self._timer.is_measuring:
            spot = self._spot(attempt.world)
            if self._timer.is_measuring:
                self._timer.note(spot[0] not in _NOT_OWN, garbage, now)
            if is_due:
                self._note_sample(spot, attempt, garbage, now)
                gap = _sampling_gap(usual)
                self._sample_due = self._sample_due + gap if now - self._sample_due < gap / 2 else now + gap
        self._close_slice_if_due(attempt)
        self._looked_at = now
        # For long steps the ordinary samples are close enough together.
        return self._sample_due if usual > 16 * _SAMPLE_EVERY else min(self._sample_due, self._timer.due)

    def _count_steps(self, attempt: Attempt, now: float) -> None:
        steps = self._hooks.steps
        count, ended = steps.ends[-1] if steps.ends else (0, 0.0)
        has_steps = count > 1
        if has_steps and now - ended > self._longest_without_a_step():
            # A job that merely stands still keeps its history.
            is_moving = attempt.world.calls_begun() - self._calls_at_open > _STEPS_MISSED * self._calls_per_step()
            has_steps = self._meaning == (attempt, steps.leaders) and not is_moving
        if not has_steps:
            count, ended = attempt.world.calls_begun(), self._ended
            if count != self._count:
                ended = (max(self._looked_at, now - (self._history.usual_step() or now)) + now) / 2
        meaning = attempt, steps.leaders if has_steps else None
        if meaning != self._meaning or count < self._count:
            self._meaning, self._history, self._timer = meaning, History(), StepTimer()
            self._open, self.encoded = None, "{}"  # which tells that it is too early
        elif self._open is None and count != self._count:
            self._open_slice(attempt, count, ended)
        self._count, self._ended = count, ended

    def _longest_without_a_step(self) -> float:
        (_, before), (count, ended) = self._hooks.steps.ends[-2], self._hooks.steps.ends[-1]
        return max(_STEPS_LAST if count > _WARM_UP_STEPS else _WARM_UP_LASTS, _STEPS_MISSED * (ended - before))

    def _calls_per_step(self) -> float:
        return max((each.calls / each.steps for each in self._history.slices), default=0)

    def _spot(self, world: World) -> Spot:
        top = self._host.training_frame()
        if top is None:
            return "other", ()
        on_gpu = world.backend.family == "nccl"
        activity, stack = spot_of(top, self._host, on_gpu)
        if activity == "communication" and not world.knows_partners():
            world.note_transfer(self._host.transfer_at(top))
        # DDP waits inside the backward pass.
        if activity == "other" and not on_gpu and "torch/autograd/" in stack[0][0] and world.is_in_flight():
            activity = "communication"
        return activity, stack

    def _note_sample(self, spot: Spot, attempt: Attempt, garbage: float, now: float) -> None:
        elapsed = now - (self._sampled_at or now)
        collecting = min(garbage - self._garbage, elapsed)
        self._sampled_at, self._garbage = now, garbage
        activity, seconds = spot[0], elapsed - collecting
        self.sample = Sample(activity, self._sees_steps)
        # Only timing tells how much of a host's wait for its GPU is communication.
        shared = seconds * attempt.recorded_share if activity == "call" and self._settings.timed else 0
        self._seconds["gc"] += collecting
        self._seconds["communication"] += shared
        self._seconds[_EXPORTED_AS.get(activity, activity)] += seconds - shared
        if self._open:
            self._open.samples += 1
            self._open.add(spot, seconds)
            if collecting:
                self._open.add(("gc", ()), collecting)
            self._samples += 1
            is_busy = None if self._samples % _SAMPLES_TO_A_WORKER else self._workers.is_next_busy()
            if is_busy is not None:
                self._open.worker_looks.append(is_busy)

    def _open_slice(self, attempt: Attempt, count: int, began: float) -> None:
        self._open, self._count_at_open = Slice(began), count
        self._calls_at_open, self._recorded_at_open = attempt.world.calls_begun(), attempt.recorded_seconds

    def _close_slice_if_due(self, attempt: Attempt) -> None:
        """By the wall clock, so that all ranks' slices hold much the same steps."""
        closing = self._open
        if closing is None:
            return
        earliest = closing.began + SLICE_SECONDS / 2
        if self._ended < earliest + -(earliest + self.wall_ahead) % SLICE_SECONDS:
            return
        closing.ended, closing.steps = self._ended, self._count - self._count_at_open
        closing.recorded_seconds = attempt.recorded_seconds - self._recorded_at_open if attempt.is_recorded else None
        closing.calls = attempt.world.calls_begun() - self._calls_at_open
        self._history.add(closing)
        self._open_slice(attempt, self._count, self._ended)
        self._add_gpu_waits(attempt.world)
        self.encoded = self._encode(attempt.world)

    @property
    def _sees_steps(self) -> bool:
        return self._meaning == (self.attempt, self._hooks.steps.leaders)

    def _add_gpu_waits(self, world: World) -> None:
        """From the last reading of the recorder's entries. The first and last steps in it may not be whole."""
        spans = world.timed_spans()
        if not spans or spans is self._spans or not self._sees_steps:
            return
        self._spans, ends = spans, list(self._hooks.steps.ends)
        times = [at for _, at in ends]
        waits: dict[int, float] = defaultdict(float)
        for called_at, seconds in zip(spans[::2], spans[1::2]):
            waits[bisect_left(times, called_at - self.wall_ahead)] += seconds
        for place in sorted(waits)[1:-1]:
            step, ended = ends[place]
            for each in self._history.slices:
                if each.began < ended <= each.ended:
                    each.gpu_waits[step] = round(waits[place], 5)

    def _encode(self, world: World) -> str:
        fields = {
            "steps": self._count if self._sees_steps else None,
            "on_gpu": world.backend.family == "nccl",
            "timed": self._settings.timed,
            **place_in_pipeline(world.groups, world.identity["rank"], world.identity["world_size"]),
            **describe_history(self._history),
        }
        text = json.dumps(fields, separators=(",", ":"))
        return text if len(text) <= MAX_PACE_BYTES else "null"


def _sampling_gap(usual_step: float) -> float:
    """A whole number of steps and a golden part of one, so that a few samples cover all of a step evenly."""
    if not usual_step:
        return _SAMPLE_EVERY * GOLDEN * 1.5
    if usual_step > 2 * _SAMPLE_EVERY:
        return usual_step / (round(usual_step / _SAMPLE_EVERY - GOLDEN) + GOLDEN)
    steps = _SAMPLE_EVERY / usual_step
    return usual_step * min((round(steps - part) + part for part in _GOLDEN_PARTS), key=lambda n: abs(n - steps))
