"""Follows a scanner through a log, and says of each message who printed it, when, and on which line."""

from collections.abc import Callable

from nccl_exporter.events.logs import Clock
from nccl_exporter.limits import KIB
from nccl_exporter.parsers.framing import CRI_HEADER
from nccl_exporter.parsers.patterns.context import Where
from nccl_exporter.parsers.prefixes import speaker
from nccl_exporter.parsers.stamps import first_stamp, last_stamp

_LOOK_BACK_BYTES = 2 * KIB
_UNDATED = Clock.NONE  # Python 3.11 is slow to look up a member, and a flood would do so for each line.
_KEPT_BYTES = _LOOK_BACK_BYTES + 16  # a stamp is found by its minutes, and its date lies before those


class Locator:
    """Places must be asked for in order, between `enter` and `leave`."""

    def __init__(self, now: Callable[[], float], *, count_lines: bool) -> None:
        self._now = now
        self._block = self._before = b""
        self._in_records = self._looks_back = False
        self._line = int(count_lines)  # the number of the line at `_counted_to`
        self._counted_to = 0
        self._time: float | None = None  # the latest stamp before `_dated_to`
        self._dated_to = 0
        self._tasks_are_ranks: bool | None = None
        self._by_role = False

    def enter(self, block: bytes, *, in_records: bool, looks_back: bool) -> None:
        self._block, self._in_records, self._looks_back = block, in_records, looks_back

    def leave(self) -> None:
        block, self._block = self._block, b""
        if self._line:
            self._line += block.count(b"\n", self._counted_to)
        self._counted_to = 0
        self._dated_to -= len(block)
        self._before = (self._before + block[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def locate(self, start: int, end: int) -> tuple[bytes, Where]:
        """For the message that follows the head `block[start:end]`. The head comes back less any CRI header."""
        block = self._block
        if self._line and start > self._counted_to:
            self._line += block.count(b"\n", self._counted_to, start)
            self._counted_to = start
        stamp = None
        if self._in_records:
            record = block.rfind(b"\n", 0, start) + 1
            if header := CRI_HEADER.match(block, record, record + 64):
                stamp = first_stamp(block, record, header.end(), self._now)
                start = max(start, header.end())
        if stamp := stamp or first_stamp(block, start, end, self._now):
            self._time, clock = stamp
        else:
            clock = _UNDATED
            if self._looks_back or self._dated_to <= 0:
                self._look_back(start)
        self._dated_to = end
        head = block[start:end]
        rank, local_rank, task, by_torch, self._by_role = speaker(head, self._by_role)
        if task is not None:
            # Rank 0 is task 0 however the job was started, so it proves nothing.
            if by_torch and self._tasks_are_ranks is not False and (task or rank):
                self._tasks_are_ranks = task == rank
            if rank is None and self._tasks_are_ranks:
                rank = task
        return head, {
            "line": self._line,
            "time": self._time,
            "clock": clock,
            "rank": rank,
            "local_rank": local_rank,
            "reprint": False,
            "labelled": task is not None or (rank is not None and b"]<std" in head),
        }

    def text_before(self, at: int) -> bytes:
        """As much as is near."""
        return (self._before + self._block[max(0, at - _LOOK_BACK_BYTES) : at])[-_LOOK_BACK_BYTES:]

    def _look_back(self, end: int) -> None:
        text, start = self._block, max(self._dated_to, end - _LOOK_BACK_BYTES)
        if start < 0:
            text = self._before + text[:end]
            start, end = max(0, start + len(self._before)), len(text)
        if stamp := last_stamp(text, start, end, self._now):
            self._time = stamp[0]
