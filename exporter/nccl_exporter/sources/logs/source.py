"""The log source as the daemon sees it."""

import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from nccl_exporter import limits
from nccl_exporter.events.base import Emit
from nccl_exporter.events.files import ProcessLog
from nccl_exporter.parsers.scanner import LogScanner
from nccl_exporter.sources.logs.follower import Follower
from nccl_exporter.sources.logs.reports import COLLECTOR
from nccl_exporter.sources.logs.table import file_capacity
from nccl_exporter.sources.logs.tail import CHUNK_BYTES, Scanner

_BUSY_REVIEW_SECONDS = 0.5
_IDLE_REVIEW_SECONDS = 2.5
_HEALTH_SECONDS = 10.0


class LogSource:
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

    def follow(self, logs: Collection[ProcessLog]) -> None:
        """Replace the set of files that ranks write to. It touches no file, and may be called from any thread."""
        with self._lock:
            self._process_logs = tuple(logs)
            if self._follower:
                self._follower.follow(self._process_logs)

    def run(self, emit: Emit, stop: threading.Event) -> None:
        # Freeing one large block raises glibc's thresholds. Below them it returns each chunk's pages to the kernel
        # and faults them in again, which adds a fifth to the cost of reading.
        bytes(4 * CHUNK_BYTES)
        follower = Follower(self._patterns, emit, self._new_scanner, self._replay_bytes, file_capacity())
        try:
            with self._lock:
                self._follower = follower
                follower.follow(self._process_logs)
            _report(follower, emit, stop)
        finally:
            with self._lock:
                self._follower = None
            follower.close()


def _report(follower: Follower, emit: Emit, stop: threading.Event) -> None:
    last_health, last_totals, health_due = None, None, 0.0
    pause = 0.1  # The first search has usually ended by then.
    while not stop.wait(pause):
        now = time.monotonic()
        health, totals = follower.review(now)
        pause = _BUSY_REVIEW_SECONDS if totals.unread_bytes or last_totals is None else _IDLE_REVIEW_SECONDS
        if totals != last_totals:
            emit(last_totals := totals)
        if health != last_health or now >= health_due:
            emit(last_health := health)
            health_due = now + _HEALTH_SECONDS
