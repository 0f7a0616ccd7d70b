"""A sample of how long recent operations took."""

from __future__ import annotations

from typing import Callable, Iterable

from .entries import Entry
from .wire import MAX_TIMINGS, clean


def gpu_duration(entry: Entry) -> float | None:
    milliseconds = entry.fields.get("duration_ms")
    return None if milliseconds is None else float(milliseconds) / 1e3


class Timings:
    def __init__(self) -> None:
        self.batch = 0
        self._rows: list[list[object]] = []
        self._taken_at = 0.0
        self._read_until: dict[str, int] = {}  # by library, since each has a recorder of its own

    def add(self, entries: Iterable[Entry], method: str, measure: Callable[[Entry], float | None], now: float) -> None:
        """Each entry is taken once. `measure` gives its seconds, where they are known."""
        measured = [
            (entry.fields["record_id"], entry, seconds)
            for entry in entries
            if entry.fields["record_id"] > self._read_until.get(entry.library, -1)
            for seconds in [measure(entry)]
            if seconds is not None and 0 <= seconds < 1e6
        ]
        newest = sorted(measured, key=lambda row: row[0])[-MAX_TIMINGS:]
        if newest:
            self._read_until[newest[-1][1].library] = newest[-1][0]
            rows = [[clean(entry.op), entry.size_bytes, round(took, 6), method] for _, entry, took in newest]
            self._rows = [*(self._rows if now == self._taken_at else ()), *rows][-MAX_TIMINGS:]
            self._taken_at, self.batch = now, self.batch + 1

    def recent(self, now: float) -> list[list[object]]:
        return self._rows if now - self._taken_at < 5 else []
