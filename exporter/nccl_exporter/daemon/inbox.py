"""The bounded queue between the sources and the state."""

import threading
from collections.abc import Hashable

from nccl_exporter.events.base import Event
from nccl_exporter.events.files import LogRead

# In log events, since one read of a log may hold thousands.
_CAPACITY = 8192


class Inbox:
    """Readings replace older ones of their kind. Everything else is kept, and a full queue holds its source back."""

    def __init__(self, capacity: int = _CAPACITY) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._events: dict[Hashable, Event] = {}
        self._load = 0
        self._closed = self._is_woken = False

    def put(self, event: Event) -> None:
        key = event.coalesce_key()
        with self._lock:
            if key is None:
                self._changed.wait_for(lambda: self._load < self._capacity or self._closed)
                self._load += 1 + (len(event.events) if isinstance(event, LogRead) else 0)
                self._changed.notify_all()
            self._events[object() if key is None else key] = event

    def take(self, timeout: float, *, until_half_full: bool = False) -> list[Event]:
        """Readings alone wake nobody: they wait for the timeout."""
        wanted = self._capacity // 2 if until_half_full else 1
        with self._lock:
            self._changed.wait_for(lambda: self._load >= wanted or self._closed or self._is_woken, timeout)
            if self._load >= self._capacity:
                self._changed.notify_all()
            events, self._events, self._load, self._is_woken = self._events, {}, 0, False
        return list(events.values())

    def wake(self) -> None:
        """Ends the present or the next `take`."""
        with self._lock:
            self._is_woken = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()
