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


class EpochCounter:
    """Lightning's bar, like many others, starts again with each epoch. This counts on."""

    def __init__(self) -> None:
        self._first_epoch: int | None = None
        self._epoch = self._step = self._end = 0

    def count(self, event: Progress) -> tuple[int | None, int | None]:
        """The step, and the step at which its epoch ends."""
        if event.epoch is None or event.step is None or not event.total:
            return event.step, event.total
        if self._first_epoch is None or event.epoch == 0:
            self._first_epoch = 0 if event.epoch == 0 or event.epochs_from_zero else 1
        # The bar is emptied a moment before it gets the new epoch's title.
        if event.step or event.epoch != self._epoch or not self._end:
            earlier = (event.epoch - self._first_epoch) * event.total
            self._epoch, self._step, self._end = event.epoch, earlier + event.step, earlier + event.total
        return self._step, self._end


class Training:
    def __init__(self) -> None:
        self.view = TrainingView()
        self.moved_at: float | None = None  # monotonic
        self.gaps: deque[float] = deque(maxlen=256)
        self._moved_live = False
        self._last_step: tuple[int | None, int | None] | None = None
        self._epochs = EpochCounter()
        self._nonfinite: dict[int | None, Counter[str]] = {}

    def note_step(self, event: Progress, at: float, live: bool) -> bool:
        """Returns whether the step moved. An evaluation's steps are progress too; a bar at 0 is still start-up."""
        step = event.step
        # Rich draws its bar into a file only once, at the end. That says nothing of the job's rhythm.
        is_only_drawing = event.is_rich_bar and self._last_step is None and step == event.total
        moved = bool(step) and (event.epoch, step) != self._last_step and not is_only_drawing
        if moved:
            self._last_step = event.epoch, step
            if live and self._moved_live and self.moved_at is not None and at - self.moved_at >= _SAME_BURST:
                self.gaps.append(at - self.moved_at)
            elif live and self._moved_live and len(self.gaps) < 2:
                self.gaps.append(_SAME_BURST)
            self.moved_at, self._moved_live = max(at, self.moved_at or at), live
        return moved

    def note_figures(self, event: Progress) -> None:
        step, total = self._epochs.count(event)
        changes = {
            "step": step,
            "total": total,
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
