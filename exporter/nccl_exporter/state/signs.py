"""Signs of life of a rank during one pause in its progress."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

from nccl_exporter.events.probe import Work
from nccl_exporter.events.ranks import Activity
from nccl_exporter.limits import KIB, MIB

# Above what a backend's polling threads and a metrics logger do in an idle process.
_WORKING_CPU_SHARE = 0.1
_WORKING_BYTES_PER_SECOND = 32 * KIB
_TRANSFER_RATE, _TRANSFER_LOOKS = 8 * KIB, 9
_SPAN = 3.0
_SHORTEST_HOLD, _LONGEST_HOLD = 2.0, 60.0


class _Sample(NamedTuple):
    at: float
    work: Work
    by_probe: bool


class _Transfer:
    """A heartbeat or a logger's report comes in one burst. A transfer keeps coming."""

    def __init__(self) -> None:
        self._totals: deque[tuple[float, int]] = deque(maxlen=_TRANSFER_LOOKS)

    def goes_on(self, at: float, total: int) -> bool:
        totals = self._totals
        if totals and at - totals[-1][0] < 0.5:
            return False
        totals.append((at, total))
        moves = [after - before for (_, before), (_, after) in pairwise(totals)]
        if not moves or moves[-1] <= 0:
            return False
        is_steady = sum(move > 0 for move in moves) >= 3 and sum(moves) >= _TRANSFER_RATE * (at - totals[0][0])
        return is_steady or moves[-1] >= MIB


class Signs:
    def __init__(self) -> None:
        self._transfers = {True: _Transfer(), False: _Transfer()}  # by whether the probe measured it
        self._wakings = 0
        self.activity: Activity | None = None
        self.thread_changed_at = 0.0
        self._samples: deque[_Sample] = deque(maxlen=8)
        self._first_work: float | None = None
        self._last_work = 0.0
        self._measured = False
        self._running_looks = 0
        self._switched_at = 0.0
        self._looked_at = 0.0

    @property
    def is_blank(self) -> bool:
        return self.activity is None and not self._samples

    def add_work(self, at: float, work: Work, by_probe: bool) -> None:
        if by_probe and self._transfers[True].goes_on(at, work.socket_bytes):
            self._worked(at)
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
        if before and before.thread != activity.thread:
            before, self.thread_changed_at = None, at
        if before is None or before.main_switches != activity.main_switches:
            self._switched_at = at
        self._looked_at = at
        # On a crowded node a thread that always wants the CPU may get little of it.
        self._running_looks = self._running_looks + 1 if activity.main_call == "running" else 0
        # One long write or flush, as to a network file system, counts no byte until it returns. But each part that
        # arrives wakes the thread, and a dead server never does.
        is_same_call = before and before.main_io_calls == activity.main_io_calls
        is_fed = is_same_call and activity.main_call == "file" and self._switched_at == at
        self._wakings = self._wakings + 1 if is_fed else 0
        transfers = self._transfers[False].goes_on(at, activity.work.socket_bytes)
        has_logged = before and activity.log_bytes > before.log_bytes
        if self._running_looks >= 3 or self._wakings >= 2 or transfers or has_logged:
            self._worked(at)

    def _worked(self, at: float) -> None:
        self._first_work = self._first_work or at
        self._last_work = max(at, self._last_work)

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
        """Since when the training thread has stayed inside one blocking call, if that is some seconds."""
        return self._switched_at if self.activity and self._looked_at - self._switched_at >= _SPAN else None
