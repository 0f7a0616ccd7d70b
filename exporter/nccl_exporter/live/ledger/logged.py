"""What an attempt's logged steps tell of its time."""

from collections import deque
from itertools import pairwise
from statistics import median_low

from nccl_exporter.goodput.table import Steps

_LATE_BY, _LATE_BY_SECONDS = 1.25, 2.0


class Beats:
    """With no probe, the job is known to have trained only between two signs of progress that came on time."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=10)
        self.trained = 0.0
        self.began_after: float | None = None  # Had it trained before, it would have logged sooner.

    def training_until(self, beat: float | None) -> list[tuple[float, float]]:
        """The spans that a beat adds. The first gap waits for the second, to be compared with it."""
        if beat is None or (self._times and beat < self._times[-1] + 0.1):
            return []
        self._times.append(beat)
        gaps = list(pairwise(self._times))
        if len(gaps) < 2:
            return []
        lengths = [ended - began for began, ended in gaps]
        usual = median_low(lengths)
        if len(gaps) == 2:
            self.began_after = self._times[0] - max(lengths)
        longest = _LATE_BY * usual + _LATE_BY_SECONDS
        new = gaps if len(gaps) == 2 else gaps[-1:]
        spans = [(began, ended if ended - began <= longest else began + usual) for began, ended in new]
        self.trained += sum(ended - began for began, ended in spans)
        return spans


class LoggedSteps:
    """A log gives a step now and then. The seconds of training before and after give the rest."""

    def __init__(self, earlier_step: int | None) -> None:
        self._latest = earlier_step
        self._marks: list[tuple[int, float]] = []  # the first and the last two, each with the seconds trained by then
        self._has_gone_back = False

    def is_new(self, step: int | None) -> bool:
        earlier, self._latest = self._latest, step
        return bool(step) and step != earlier

    def add(self, step: int, trained: float) -> None:
        self._has_gone_back |= bool(self._marks) and step <= self._marks[-1][0]
        self._marks.append((step, trained))
        del self._marks[1:-2]

    def steps(self, trained: float) -> Steps | None:
        if self._has_gone_back:
            return Steps(0, 0, 0)
        if len(self._marks) < 2 or self._marks[-1][1] <= self._marks[0][1]:
            return None
        (first, at_first), (before, _), (last, at_last) = self._marks[0], self._marks[-2], self._marks[-1]
        each = (at_last - at_first) / (last - first)
        reached = last + min(max(trained - at_last, 0) / each, last - before)
        return Steps(round(max(first - at_first / each, 0), 1), round(reached, 1), float(f"{each:.4g}"))
