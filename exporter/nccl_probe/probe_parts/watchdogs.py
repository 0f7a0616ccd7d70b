"""Follows the threads that count nccl2's completions: one for each group, which makes a round once a second.

Such a thread has no name. Between rounds it rests on a condition variable, which lies in the same object as the
group's communicator. Memory is read through /proc, where a bad address is an error and never a crash.
"""

from __future__ import annotations

import os
import struct
from collections import deque
from contextlib import suppress
from typing import Collection

from .pristine import monotonic, time
from .procfs import TimedWait, read_text, timed_wait

# The communicator's address lies 440 bytes before the variable in PyTorch 2.15 and 2.16.
_WORDS_SEARCHED = 128
_LONGEST_REST = 2.0
# A round has ended this long after it was due, and what it found is taken to hold for this long.
ROUND_TAKES, _ROUND_HOLDS = 0.005, 0.05
_ROUNDS_KEPT = 8


def _read_words(process: str, address: int, count: int) -> tuple[int, ...]:
    descriptor = os.open(f"{process}/mem", os.O_RDONLY)
    try:
        data = os.pread(descriptor, 8 * count, address)
    finally:
        os.close(descriptor)
    return struct.unpack(f"{count}q", data.ljust(8 * count, b"\0"))


class Watchdog:
    def __init__(self, process: str, wait: TimedWait) -> None:
        self._process, self._wait = process, wait
        self.due = 0.0  # when its next round begins, as last read
        self.watched_at = 0.0  # the last round that the probe's look came just after
        self._busy_rounds: deque[bool] = deque(maxlen=_ROUNDS_KEPT)
        self._overdue_since: float | None = None

    def _until_next_round(self) -> float | None:
        """In seconds. None if the round is long overdue, or the thread has gone."""
        try:
            seconds, nanoseconds = _read_words(self._process, self._wait.deadline_address, 2)
        except OSError:
            return None
        left = seconds + nanoseconds / 1e9 - (time() if self._wait.uses_wall_clock else monotonic())
        return left if abs(left) < _LONGEST_REST else None

    def look(self, is_busy: bool, now: float) -> None:
        """`is_busy` is what the counters say. That is true of the GPU only just after a round."""
        if now < self.due:
            return
        left = self._until_next_round()
        if left is None:
            self._overdue_since = self._overdue_since or now
            return
        if left > 0 and now - self.due < _ROUND_HOLDS:
            self._busy_rounds.append(is_busy)
            self.watched_at = now
        self.due, self._overdue_since = now + left, None

    def is_stuck(self, now: float) -> bool:
        """It is blocked, as in a driver that does not answer, or has ended."""
        return self._overdue_since is not None and now - self._overdue_since >= 1

    @property
    def busy_share(self) -> float:
        """Of the last rounds that were watched, those that left an operation unfinished."""
        return sum(self._busy_rounds) / max(len(self._busy_rounds), 1)


def find_watchdogs(communicators: Collection[int], process: str = "/proc/self") -> dict[int, Watchdog]:
    """By the communicator's address. One that is not at rest just now is missed."""
    nearest: dict[int, tuple[int, TimedWait]] = {}
    for thread in os.listdir(f"{process}/task"):
        with suppress(OSError):
            wait = timed_wait(read_text(f"{process}/task/{thread}/syscall"))
            if wait is None:
                continue
            before = _read_words(process, (wait.variable // 8 - _WORDS_SEARCHED) * 8, _WORDS_SEARCHED)
            for distance, word in enumerate(reversed(before)):
                if word in communicators:
                    nearest[word] = min((distance, wait), nearest.get(word, (distance, wait)))
                    break
    return {communicator: Watchdog(process, wait) for communicator, (_, wait) in nearest.items()}
