"""Reads a recorder that PyTorch's FlightRecorderHook fills. The hook owns no CUDA events, so reading risks nothing.

Its counters give `op_id`, which counts every call of a group from 0, sends and receives included. A group with two
backends has one count for both.
"""

from __future__ import annotations

from itertools import chain

from .entries import Entry, Standing, standing
from .groups import Place
from .matching import TRUSTED_AFTER, MatchedGroup, MatchingReader
from .recorder import Counters
from .timings import Timings
from .wire import MAX_PEERS, Json

_MARKS_KEPT = 32


class HookedGroup(MatchedGroup):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.is_shared = place.is_shared
        self.tells_ends = True  # otherwise the hook retires each call at once, and `done` never moves
        self._known = (-1, 0)  # an `op_id`, and how many collectives had been called by then
        self._marks: list[tuple[int, int]] = []  # the same, for calls that were unfinished at earlier looks

    def look(self, counters: Counters, now: float, count: int | None = None) -> None:
        """`count` is the backend's own count of its collectives, and must have been taken before `counters`."""
        if counters == self.counters and count in (None, self.enqueued):
            return
        self.counters, self.used_at = counters, now
        if count is None:
            op_id, count = self._known
            count += max(counters.queued - op_id, 0) if self.trusted else 0
        else:
            self._known = counters.queued, count
        done = counters.done if self.tells_ends else counters.queued
        marks = [*self._marks[:_MARKS_KEPT], (counters.queued, count)]
        self._marks = [mark for mark in marks if mark[0] > done]
        # Each unfinished call is taken for a collective, so beside transfers this is a lower bound.
        surely_completed = max(called - max(op_id - done, 0) for op_id, called in marks)
        self.enqueued, self.completed = count, max(self.completed or 0, surely_completed)

    def read(self, entries: list[Entry], counters: Counters) -> None:
        """Takes its numbers from all its entries in the ring. `counters` were taken before those."""
        found, last = standing(entries), entries[-1]
        self.counters, self.mixed = counters, found.mixed
        self.enqueued, self.completed = found.enqueued, found.completed
        self.trusted = not (found.mixed or self.is_shared) and found.enqueued >= TRUSTED_AFTER
        self.tells_ends = counters.done >= 0 or not last.retired or last.fields["state"] == "completed"
        self._known, self._marks = (last.op_id, found.enqueued), []


class Hooked(MatchingReader[HookedGroup]):
    """For a backend that waits on the host, such as gloo or MPI."""

    _read: dict[int, Standing] | None = None  # what entries have shown during this pause

    def new_group(self, place: Place) -> HookedGroup:
        return HookedGroup(place)

    def has_completed(self) -> bool:
        """Where no end is told, a rank that calls again has got through its first call."""
        may_hide_ends = self.name != "gloo"
        return any(each.done >= 0 or (may_hide_ends and each.queued > 0) for each in self.live_counters())

    def forget_pause(self) -> None:
        self._read = None

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        if self._read is None or self.moved_since_reading():
            self._read = {pg_id: standing(own) for pg_id, own in self.read().items()}
        pending: list[Json] = []
        for group in self.groups:
            if group.pg_id in self._read:
                found = self._read[group.pg_id]
                # A transfer ends only once it is waited for, and holds nothing up until then.
                operations = found.unfinished[:1] or (found.transfers if stack["blocked"] else [])
                pending += map(group.pending, operations[:MAX_PEERS])
        return pending

    def read(self) -> dict[int, list[Entry]]:
        entries = self.match_entries()
        for group in self.groups:
            if group.pg_id in entries:
                group.read(entries[group.pg_id], self.counters_at_reading(group.pg_id))
        if not all(group.tells_ends for group in self.groups):
            self.note = f"the {self.name} backend does not tell when an operation ends, so its numbers count calls"
        return entries

    def read_last_numbers(self) -> None:
        self.read()

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        entries = self.read()
        if seconds:
            timings.add(chain(*entries.values()), "host_poll", _gloo_duration, now)


def _gloo_duration(entry: Entry) -> float | None:
    """Gloo reports a collective's end at once. Another backend may learn of it much later."""
    ended = entry.fields.get("time_discovered_completed_ns")
    is_prompt = entry.is_gloo and not entry.is_transfer
    return (ended - entry.fields["time_created_ns"]) / 1e9 if ended and is_prompt else None
