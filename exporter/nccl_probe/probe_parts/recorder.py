"""The calls into one of PyTorch's Flight Recorders. NCCL and gloo each have their own."""

from __future__ import annotations

import pickle
from typing import Callable, NamedTuple

from .entries import Entry, by_group

Dump = Callable[[bool, bool, bool], bytes]


class Counters(NamedTuple):
    """Each is the number of an operation, or -1. Sends and receives move them too, by a count of their own."""

    queued: int = -1
    started: int = -1  # needs timing
    done: int = -1


class Recorder:
    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._raw = b""
        self.status: dict[int, Counters] = {}  # by pg_id
        self.length = 0  # of the ring, when it was last read whole

    def poll(self) -> bool:
        """Read the counters, which takes microseconds and no CUDA call, and tell whether they moved."""
        raw = self._dump(False, False, False)
        if raw == self._raw:
            return False
        before = self.status
        self.status = {
            int(pg_id): Counters(
                *(int(counters[f"last_{word}_collective"]) for word in ("enqueued", "started", "completed"))
            )
            for pg_id, counters in pickle.loads(raw)["pg_status"].items()
        }
        self._raw = raw
        return self.status != before

    def entries(self, only_unfinished: bool = False) -> dict[int, list[Entry]]:
        """Holds the GIL for about 25 ms for each thousand entries, or a tenth of that with `only_unfinished`."""
        entries = pickle.loads(self._dump(True, False, only_unfinished)).get("entries") or []
        if not only_unfinished:
            self.length = len(entries)
        return by_group(entries)
