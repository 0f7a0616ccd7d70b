"""A job's training steps and losses, as its logs tell them."""

import math
from collections import Counter, deque
from typing import NamedTuple

from nccl_exporter import limits
from nccl_exporter.events.logs import NonFiniteLoss, Progress

# Ranks print one step moments apart, and a bar is redrawn many times a second. Neither is the job's rhythm.
_SAME_BURST = 1.0


class TrainingView(NamedTuple):
    step: int | None = None
    total: int | None = None
    step_seconds: float | None = None
    loss: float | None = None
    throughput: float | None = None
    throughput_unit: str = ""
    nonfinite_losses: int | None = None
    last_nonfinite_at: float | None = None


class Training:
    def __init__(self) -> None:
        self.view = TrainingView()
        self.moved_at: float | None = None  # monotonic
        self.gaps: deque[float] = deque(maxlen=256)
        self._moved_live = False
        self._last_step: int | None = None
        self._nonfinite: dict[int | None, Counter[str]] = {}

    def note_step(self, step: int | None, at: float, live: bool) -> bool:
        """Returns whether the step moved. An evaluation's steps are progress too; a bar at 0 is still start-up."""
        moved = bool(step) and step != self._last_step
        if moved:
            self._last_step = step
            if live and self._moved_live and self.moved_at is not None and at - self.moved_at >= _SAME_BURST:
                self.gaps.append(at - self.moved_at)
            elif live and self._moved_live and len(self.gaps) < 2:
                self.gaps.append(_SAME_BURST)
            self.moved_at, self._moved_live = max(at, self.moved_at or at), live
        return moved

    def note_figures(self, event: Progress) -> None:
        changes = {
            "step": event.step,
            "total": event.total,
            "step_seconds": event.step_seconds,
            "loss": event.loss if event.loss is not None and math.isfinite(event.loss) else None,
            "throughput": event.throughput,
            "throughput_unit": event.throughput_unit,
            "nonfinite_losses": self.view.nonfinite_losses or 0,
        }
        self.view = self.view._replace(**{name: value for name, value in changes.items() if value is not None})  # type: ignore[arg-type]

    def add_nonfinite(self, event: NonFiniteLoss, file: str, at: float | None) -> None:
        """`torchrun --tee` writes each line to two files, so a rank's count is that of its fullest file."""
        writer = event.local_rank if event.local_rank is not None else event.rank
        if writer not in self._nonfinite and len(self._nonfinite) >= limits.PROCESSES:
            writer = None
        by_file = self._nonfinite.setdefault(writer, Counter())
        new = by_file[file] == max(by_file.values(), default=0)
        by_file[file] += 1
        self.view = self.view._replace(
            nonfinite_losses=(self.view.nonfinite_losses or 0) + new,
            last_nonfinite_at=max(filter(None, (at, self.view.last_nonfinite_at)), default=None),
        )
