"""Reads gloo's own recorder, which has no entries for sends and receives. Reading it risks nothing."""

from __future__ import annotations

from itertools import chain

from .entries import Entry, standing
from .groups import Place
from .matching import TRUSTED_AFTER, MatchedGroup, MatchingReader
from .pristine import monotonic, sleep, time
from .recorder import Counters
from .timings import Timings
from .wire import Json

_BURST_TICK = 0.002


class GlooGroup(MatchedGroup):
    def look(self, counters: Counters, now: float) -> None:
        if counters != self.counters:
            self.counters, self.used_at = counters, now
            if self.trusted:
                self.enqueued, self.completed = counters.queued, max(counters.done, self.completed or 0)

    def read(self, entries: list[Entry]) -> list[Json]:
        found = standing(entries)
        self.enqueued, self.completed, self.mixed = found.enqueued, found.completed, found.mixed
        self.trusted = not found.mixed and found.enqueued >= TRUSTED_AFTER
        return [self.pending(operation) for operation in found.unfinished[:1]]


class Gloo(MatchingReader[GlooGroup]):
    may_stay_empty = True
    _read: list[Json] | None = None  # what entries have shown during this pause

    def new_group(self, place: Place) -> GlooGroup:
        return GlooGroup(place)

    def has_completed(self) -> bool:
        return any(counters.done > 0 for counters in self.live_counters())

    def forget_pause(self) -> None:
        self._read = None

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        """A transfer may have spoilt the counters since the last reading, so each pause needs one."""
        if self._read is None:
            self._read = self.read()[0]
        return self._read

    def read_last_numbers(self) -> None:
        self.read()

    def read(self) -> tuple[list[Json], dict[int, list[Entry]]]:
        entries = self.match_entries()
        pending = []
        for group in self.groups:
            if group.pg_id in entries:
                pending += group.read(entries[group.pg_id])
        return pending, entries

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        """Gloo does not record when an operation ends, so look often for a moment before reading."""
        ended: dict[tuple[int, int], float] = {}
        deadline, looked = monotonic() + seconds, time()
        self.recorder.poll()
        while monotonic() < deadline:
            sleep(_BURST_TICK)
            before, wall = self.recorder.status, time()
            if self.recorder.poll() and wall - looked < 5 * _BURST_TICK:
                for pg_id, counters in before.items():
                    done = self.recorder.status[pg_id].done
                    ended.update({(pg_id, op_id + 1): wall for op_id in range(max(counters.done, done - 8), done)})
            looked = wall

        def took(entry: Entry) -> float | None:
            end = ended.get((entry.fields["pg_id"], entry.fields["op_id"]))
            return end - entry.fields["time_created_ns"] / 1e9 if end and entry.retired else None

        timings.add(chain(*self.read()[1].values()), "host_poll", took, now)
