"""The bounded queue between the sources and the state."""

import threading
from collections.abc import Hashable

from nccl_exporter.events.base import Event
from nccl_exporter.events.files import LogRead
from nccl_exporter.live.calm import is_routine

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
        self._closed = self._is_woken = self._has_news = False

    @property
    def has_more_than_readings(self) -> bool:
        return self._load > 0

    def put(self, event: Event) -> None:
        key = event.coalesce_key()
        with self._lock:
            if key is None:
                self._changed.wait_for(lambda: self._load < self._capacity or self._closed)
                self._load += 1 + (len(event.events) if isinstance(event, LogRead) else 0)
                is_first_news = not self._has_news and not is_routine(event)
                self._has_news |= is_first_news
                if is_first_news or self._is_half_full():
                    self._changed.notify_all()
            self._events[object() if key is None else key] = event

    def take(self, timeout: float, *, until_half_full: bool = False) -> list[Event]:
        """Readings and steps alone wake nobody: they wait for the timeout."""

        def is_ready() -> bool:
            return (self._has_news and not until_half_full) or self._is_woken or self._closed or self._is_half_full()

        with self._lock:
            self._changed.wait_for(is_ready, timeout)
            if self._load >= self._capacity:
                self._changed.notify_all()
            events, self._events, self._load = self._events, {}, 0
            self._is_woken = self._has_news = False
        return list(events.values())

    def _is_half_full(self) -> bool:
        return self._load >= self._capacity // 2

    def wake(self) -> None:
        """Ends the present or the next `take`."""
        with self._lock:
            self._is_woken = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()
