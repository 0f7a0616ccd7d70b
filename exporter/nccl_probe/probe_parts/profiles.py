"""Sums a history up for the record. `nccl_exporter.events.pace` defines the fields."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

from .activities import Spot
from .history import History, Slice, mean_step
from .own_time import GOLDEN
from .wire import Json, clean

_MOST_SPOTS, _MOST_STEPS, _FEWEST_LOOKS = 24, 24, 16


def describe_history(history: History) -> Json:
    if not history.slices:
        return {}
    frames: dict[tuple[str, str, int], int] = {}
    recent = history.recent()
    is_past = history.best and history.best[0].began < recent[0].began
    return {
        "recent": _period(recent, frames),
        "best": _period(history.best, frames) if is_past else None,
        "at_best_until": round(history.at_best_until, 1),
        "noise": round(history.noise / len(recent) ** 0.5, 4),
        "history": [(round(at), round(seconds, 5)) for at, seconds in history.points],
        "frames": [(_short_path(file), clean(name)[:80], max(line, 0)) for file, name, line in frames],
    }


def _short_path(file: str) -> str:
    """What is left still tells an installed package from the job's own code."""
    _, installed, rest = file.rpartition("-packages/")
    return clean(f"/site-packages/{rest[:120]}" if installed else file[-120:])


def _period(slices: Sequence[Slice], frames: dict[tuple[str, str, int], int]) -> Json:
    seconds, steps = sum(each.seconds for each in slices), sum(each.steps for each in slices)
    spots = _bounded(slices)
    sampled = sum(spots.values()) or 1
    gpu_waits = [wait for each in slices for wait in each.gpu_waits.items()]
    looks = [is_busy for each in slices for is_busy in each.worker_looks]
    return {
        "seconds": round(seconds, 1),
        "step": round(mean_step(slices), 6),
        "quick_step": round(sorted(each.step_seconds for each in slices)[(len(slices) - 1) // 4], 6),
        "calls": round(max(sum(each.calls for each in slices), 0) / steps, 2),
        "samples": sum(each.samples for each in slices),
        "recorded_share": _recorded_share(slices),
        "workers_busy": round(sum(looks) / len(looks), 2) if len(looks) >= _FEWEST_LOOKS else None,
        "spots": [(activity, [frames.setdefault(each, len(frames)) for each in stack]) for activity, stack in spots],
        "shares": [round(spent / sampled, 4) for spent in spots.values()],
        "own_times": [own for each in slices for own in each.own_times][-_MOST_STEPS:],
        # Chosen by their numbers, so that ranks which read the recorder at different times send the same steps.
        "gpu_waits": sorted(sorted(gpu_waits, key=lambda wait: wait[0] * GOLDEN % 1)[:_MOST_STEPS]),
        "gpu_wait": round(sum(wait for _, wait in gpu_waits) / len(gpu_waits), 6) if gpu_waits else None,
    }


def _recorded_share(slices: Sequence[Slice]) -> float | None:
    known = [(each.recorded_seconds, each.seconds) for each in slices if each.recorded_seconds is not None]
    recorded, seconds = map(sum, zip((0, 0), *known))
    return round(min(recorded / seconds, 1), 3) if 2 * len(known) > len(slices) else None


def _bounded(slices: Sequence[Slice]) -> Counter[Spot]:
    """The lesser spots keep only their activity."""
    spots: Counter[Spot] = Counter()
    for each in slices:
        spots.update(each.spots)
    kept: Counter[Spot] = Counter()
    for place, ((activity, stack), seconds) in enumerate(spots.most_common()):
        kept[activity, stack if place < _MOST_SPOTS else ()] += seconds
    return kept
