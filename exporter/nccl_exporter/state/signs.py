"""Signs of life of a rank during one pause in its progress."""

from collections import deque
from typing import NamedTuple

from nccl_exporter.events.probe import Work
from nccl_exporter.events.ranks import Activity
from nccl_exporter.limits import KIB

# Above what a backend's polling threads and a metrics logger do in an idle process.
_WORKING_CPU_SHARE = 0.1
_WORKING_BYTES_PER_SECOND = 32 * KIB
_SPAN = 3.0
_SHORTEST_HOLD, _LONGEST_HOLD = 2.0, 60.0


class _Sample(NamedTuple):
    at: float
    work: Work
    by_probe: bool


class Signs:
    def __init__(self) -> None:
        self.activity: Activity | None = None
        self._samples: deque[_Sample] = deque(maxlen=8)
        self._first_work: float | None = None
        self._last_work = 0.0
        self._measured = False
        self._running_looks = 0
        self._switched_at = 0.0
        self._looked_at = 0.0

    def add_work(self, at: float, work: Work, by_probe: bool) -> None:
        if self._samples and self._samples[-1].by_probe != by_probe:
            self._samples.clear()  # The two do not count quite the same things.
        if earlier := next((sample for sample in reversed(self._samples) if at - sample.at >= _SPAN), None):
            self._measured = True
            span = at - earlier.at
            if (
                work.cpu_seconds - earlier.work.cpu_seconds >= _WORKING_CPU_SHARE * span
                or work.io_bytes - earlier.work.io_bytes >= _WORKING_BYTES_PER_SECOND * span
            ):
                self._worked(at)
        if not self._samples or at - self._samples[-1].at >= 0.5:
            self._samples.append(_Sample(at, work, by_probe))

    def add_activity(self, at: float, activity: Activity) -> None:
        before, self.activity = self.activity, activity
        if before is None or before.main_switches != activity.main_switches:
            self._switched_at = at
        self._looked_at = at
        # On a crowded node a thread that always wants the CPU may get little of it.
        self._running_looks = self._running_looks + 1 if activity.main_call == "running" else 0
        if self._running_looks >= 3 or (before and activity.log_bytes > before.log_bytes):
            self._worked(at)

    def _worked(self, at: float) -> None:
        self._first_work = self._first_work or at
        self._last_work = at

    def working(self, now: float) -> bool | None:
        """None until it has been watched for long enough.

        Long work earns a long benefit of the doubt, as a checkpoint has quiet spells. The last moments of a
        step, seen just before a hang, earn little.
        """
        if self._first_work is not None:
            hold = min(max(self._last_work - self._first_work, _SHORTEST_HOLD), _LONGEST_HOLD)
            if now - self._last_work <= hold:
                return True
        return False if self._measured else None

    @property
    def parked_since(self) -> float | None:
        """Since when the main thread has stayed inside one blocking call, if that is some seconds."""
        return self._switched_at if self.activity and self._looked_at - self._switched_at >= _SPAN else None
