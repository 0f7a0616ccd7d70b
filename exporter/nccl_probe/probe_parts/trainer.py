"""Which thread runs the training loop. Under Ray Train, for one, it is not the main thread."""

from __future__ import annotations

import sys
from collections import Counter, deque
from types import FrameType
from typing import Iterator

from .frames import STANDARD_WAITS, TRAINING_FILES, likely_trainer

_TRAINING_CALLS = frozenset(
    ("backward", "zero_grad", "all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "barrier")
)
_LOOKS_KEPT = 32


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(64):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def _trains(top: FrameType) -> bool:
    return not top.f_code.co_filename.endswith(STANDARD_WAITS) and any(
        frame.f_code.co_filename.endswith(TRAINING_FILES) or not _TRAINING_CALLS.isdisjoint(frame.f_code.co_names)
        for frame in outwards(top)
    )


class Trainer:
    def __init__(self, main_thread: int) -> None:
        self._main_thread = main_thread
        self._looks: deque[list[int]] = deque(maxlen=_LOOKS_KEPT)
        self._turns = 0
        self.thread = main_thread

    def wants_a_look(self) -> bool:
        """Asked at each progress. The answer seldom changes, so the looks soon become rare."""
        self._turns += 1
        return self._turns <= _LOOKS_KEPT or self._turns % _LOOKS_KEPT == 0

    def note(self, tops: dict[int, FrameType]) -> None:
        self._looks.append([thread for thread, top in tops.items() if _trains(top)])
        self.choose(tops)

    def choose(self, tops: dict[int, FrameType]) -> None:
        """A side thread may use collectives too, so a main thread that was seen to train keeps the part."""
        seen = Counter(thread for look in self._looks for thread in look if thread in tops)
        if self._main_thread in seen:
            self.thread = self._main_thread
        elif seen:
            self.thread = seen.most_common(1)[0][0]
        else:
            threads = [self._main_thread, *(thread for thread in tops if thread != self._main_thread)]
            codes = [[frame.f_code for frame in outwards(tops.get(thread))] for thread in threads]
            self.thread = threads[likely_trainer([[(c.co_filename, c.co_name) for c in each] for each in codes])]

    def native_id(self) -> int | None:
        """The kernel's number for it, unless it is the main thread."""
        known = getattr(sys.modules.get("threading"), "_active", {}).get(self.thread)
        return getattr(known, "native_id", None) if self.thread != self._main_thread else None
