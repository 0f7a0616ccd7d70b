"""Tells the training loop's progress bar from an evaluation's, where neither has a title."""

from nccl_exporter.events.logs import Progress


class Bars:
    def __init__(self) -> None:
        self._training: Progress | None = None
        self._is_proven = False  # a trainer has reported beside it, so it is no bar of the data's preparation
        self._other: Progress | None = None

    def is_training(self, bar: Progress) -> bool:
        known = self._training
        if known and known.step and bar.total != known.total:
            is_inside = known.step < (known.total or 0) > (bar.total or 0)
            if is_inside or self._is_proven:
                self._other = bar
                return False
        self._is_proven = self._is_proven and known is not None and bar.total == known.total
        self._training, self._other = bar, None
        return True

    def note_report(self, *, has_loss: bool) -> None:
        """A training loss beside another bar that is under way shows a second training."""
        other = self._other
        if has_loss and other and 0 < (other.step or 0) < (other.total or 0):
            self._training, self._other = other, None
        self._is_proven = self._training is not None
