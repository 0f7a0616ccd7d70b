"""The log source as the daemon sees it."""

import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from nccl_exporter import limits
from nccl_exporter.events.base import Emit
from nccl_exporter.events.files import LogTotals, ProcessLog
from nccl_exporter.parsers.literals import finders
from nccl_exporter.parsers.scanner import LogScanner
from nccl_exporter.sources.base import Source, poll
from nccl_exporter.sources.logs.follower import Follower
from nccl_exporter.sources.logs.reports import COLLECTOR
from nccl_exporter.sources.logs.table import file_capacity
from nccl_exporter.sources.logs.tail import CHUNK_BYTES, Scanner

_FIRST_REVIEW_SECONDS = 0.1  # The first search has usually ended by then.
_BUSY_REVIEW_SECONDS = 0.5
_IDLE_REVIEW_SECONDS = 2.5


class LogSource(Source):
    name = COLLECTOR

    def __init__(
        self,
        patterns: Sequence[str],
        *,
        step_patterns: Sequence[re.Pattern[bytes]] = (),
        replay_bytes: int = limits.REPLAY_BYTES,
        new_scanner: Callable[[], Scanner] | None = None,
    ) -> None:
        self._patterns = patterns
        self._replay_bytes = replay_bytes
        self._new_scanner = new_scanner or partial(LogScanner, now=time.time, step_patterns=step_patterns)
        self._lock = threading.Lock()
        self._process_logs: Collection[ProcessLog] = ()
        self._follower: Follower | None = None
        self._totals: LogTotals | None = None

    def follow(self, logs: Collection[ProcessLog]) -> None:
        """Replace the set of files that ranks write to. It touches no file, and may be called from any thread."""
        with self._lock:
            self._process_logs = tuple(logs)
            if self._follower:
                self._follower.follow(self._process_logs)

    def run(self, emit: Emit, stop: threading.Event) -> None:
        finders()  # If the scanner cannot be built, the collector is down.
        # Freeing one large block raises glibc's thresholds. Below them it returns each chunk's pages to the kernel
        # and faults them in again, which adds a fifth to the cost of reading.
        bytes(4 * CHUNK_BYTES)
        follower = Follower(self._patterns, emit, self._new_scanner, self._replay_bytes, file_capacity())
        try:
            with self._lock:
                self._follower = follower
                follower.follow(self._process_logs)
            self._totals = None
            if not stop.wait(_FIRST_REVIEW_SECONDS):
                poll(partial(self._review, follower), emit, stop)
        finally:
            with self._lock:
                self._follower = None
            follower.close()

    def _review(self, follower: Follower, emit: Emit) -> float:
        health, totals = follower.review(time.monotonic())
        before, self._totals = self._totals, totals
        if totals != before:
            emit(totals)
        emit(health)
        return _BUSY_REVIEW_SECONDS if totals.unread_bytes or before is None else _IDLE_REVIEW_SECONDS
