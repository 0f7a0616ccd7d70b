"""Holds the garbage collector off, and times it exactly. It holds the GIL, so no sample ever finds it at work."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from itertools import accumulate, chain, compress
from operator import methodcaller
from typing import Any, Callable

from .pristine import monotonic_ns

_call_each = partial(map, methodcaller("__call__"))


def without_collecting(action: Callable[[], Any]) -> Any:
    """For an action in C. No bytecode runs meanwhile, so no thread can see the collector off, switch it, or fork."""
    was_on: list[bool] = []
    steps = chain(
        map(was_on.append, _call_each([gc.isenabled])),
        _call_each([gc.disable, action]),
        _call_each(compress([gc.enable], was_on)),
    )
    try:
        return list(steps)[2]
    except BaseException:
        if any(was_on):
            gc.enable()
        raise


def _summing_times(total: deque[int]) -> Any:
    """A property that adds the time to `total` whenever it is read."""
    return property(partial(next, map(total.append, accumulate(iter(monotonic_ns, None)))))


class GarbageClock:
    def __init__(self) -> None:
        self._starts, self._stops = deque([0], maxlen=1), deque([0], maxlen=1)
        self._nanoseconds = 0

    def install(self) -> None:
        """The callback runs no bytecode. A signal's handler could run in that, and what it raised would be lost."""
        phases = type("Phases", (), {"start": _summing_times(self._starts), "stop": _summing_times(self._stops)})
        gc.callbacks.append(partial(getattr, phases()))

    def seconds(self) -> float:
        """In all. While a collection is under way, as in a finalizer, the starts outweigh the stops."""
        self._nanoseconds = max(self._nanoseconds, self._stops[0] - self._starts[0])
        return self._nanoseconds / 1e9
