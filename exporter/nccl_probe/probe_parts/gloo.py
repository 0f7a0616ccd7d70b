"""Where the rank stands in its gloo groups. Only entries link its counters to groups; reading them risks nothing."""

from __future__ import annotations

from itertools import chain

from .entries import Entry, standing
from .groups import Group
from .pristine import monotonic, sleep, time
from .recorder import Counters, Dump, Recorder
from .timings import Timings
from .wire import Json

_BURST_TICK = 0.002
# A group that has made this many collectives and no transfer is followed by its counters.
_TRUSTED_AFTER = 8


class GlooGroup(Group):
    pg_id: int | None = None
    trusted = False

    def look(self, counters: Counters, now: float) -> None:
        if counters != self.counters:
            self.counters, self.used_at = counters, now
            if self.trusted:
                self.enqueued, self.completed = counters.queued, max(counters.done, self.completed or 0)

    def read(self, entries: list[Entry]) -> list[Json]:
        found = standing(entries)
        self.enqueued, self.completed, self.mixed = found.enqueued, found.completed, found.mixed
        self.trusted = not found.mixed and found.enqueued >= _TRUSTED_AFTER
        return [self.pending(operation) for operation in found.unfinished[:1]]


class Gloo:
    def __init__(self, dump: Dump) -> None:
        self.recorder = Recorder(dump)
        self.groups: list[GlooGroup] = []
        self._seen: set[int] = set()
        self._claimed: set[int] = set()  # Destroyed groups stay in the recorder, and successors take their names.
        self._read_at: dict[int, Counters] = {}
        self._looked: dict[int, Counters] = {}
        self._read: list[Json] | None = None  # what entries have shown during this pause

    def look(self, now: float) -> bool:
        """Returns whether the counters moved."""
        self.recorder.poll()
        before, self._looked = self._looked, self.recorder.status
        for group in self.groups:
            if group.pg_id is not None:
                group.look(self._looked[group.pg_id], now)
        return before != self._looked

    def unread(self) -> list[Counters]:
        """Of the groups that were first used after the entries were last read."""
        return [counters for pg_id, counters in self.recorder.status.items() if pg_id not in self._seen]

    def needs_entries(self) -> bool:
        moved = {pg_id for pg_id, counters in self.recorder.status.items() if counters != self._read_at.get(pg_id)}
        return bool(self.unread()) or any(not group.trusted and group.pg_id in moved for group in self.groups)

    def in_flight(self) -> bool:
        return any(group.counters.queued > group.counters.done for group in self.groups)

    def forget_pause(self) -> None:
        self._read = None

    def pending(self) -> list[Json]:
        """A transfer may have spoilt the counters since the last reading, so each pause needs one."""
        if self._read is None:
            self._read = self.read()[0]
        return self._read

    def read(self) -> tuple[list[Json], dict[int, list[Entry]]]:
        self.recorder.poll()
        self._read_at = self.recorder.status
        # A destroyed world's reading must leave its successor's groups unread.
        if not all(group.is_destroyed for group in self.groups):
            self._seen.update(self.recorder.status)
        entries = self.recorder.entries() if self.recorder.status and self.groups else {}
        self.recorder.poll()
        unclaimed = {entries[pg_id][-1].group_name: pg_id for pg_id in sorted(entries.keys() - self._claimed)}
        pending = []
        for group in self.groups:
            # Of two with one name, the later is the live one.
            if unclaimed.get(group.name, -1) > (-1 if group.pg_id is None else group.pg_id) and not group.is_destroyed:
                group.pg_id = unclaimed[group.name]
                self._claimed.add(group.pg_id)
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
