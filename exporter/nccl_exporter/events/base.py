"""What every source says, whatever it watches."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from msgspec import Struct


class Instant(NamedTuple):
    """One moment on both clocks: `mono` measures durations, `wall` is what gets exported."""

    mono: float
    wall: float

    def wall_as_of(self, now: "Instant") -> float:
        """What the wall clock would have shown, had it been set then as it is now."""
        return self.wall + round((now.wall - now.mono) - (self.wall - self.mono))


class JobKey(NamedTuple):
    namespace: str
    name: str


class Event(Struct, frozen=True):
    """A message from a source to the state."""

    def coalesce_key(self) -> Hashable | None:
        """A queued event is replaced by a newer one with the same key. With no key it is never dropped."""
        return None


Emit = Callable[[Event], None]


class CollectorHealth(Event, frozen=True):
    """Sent after each pass of a source. The daemon logs a change of `up` or `detail` once."""

    collector: str
    up: bool
    detail: str = ""
    # False where the node has nothing of the kind (no driver, no API server), so down is no fault.
    expected: bool = True

    def coalesce_key(self) -> Hashable:
        return ("health", self.collector)


class Dropped(Event, frozen=True):
    """Input that was ignored. `reason` is a label from a fixed set; `detail` is logged once."""

    collector: str
    reason: str
    count: int = 1
    detail: str = ""
