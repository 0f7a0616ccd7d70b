"""For recorders whose counters are filed under an index that only their entries link to a group."""

from __future__ import annotations

from typing import TypeVar

from .entries import Entry
from .groups import Group
from .reader import Reader
from .recorder import Counters, Dump
from .settings import Settings

# A group that has made this many collectives and no transfer is followed by its counters.
TRUSTED_AFTER = 8


class MatchedGroup(Group):
    pg_id: int | None = None
    trusted = False  # its numbers can be followed without the entries

    def look(self, counters: Counters, now: float) -> None:
        raise NotImplementedError


M = TypeVar("M", bound=MatchedGroup)


class MatchingReader(Reader[M]):
    def __init__(self, name: str, dump: Dump, settings: Settings) -> None:
        super().__init__(name, dump, settings)
        self._seen: set[int] = set()
        self._claimed: set[int] = set()  # Destroyed groups stay in the recorder, and successors take their names.
        self._read_at: dict[int, Counters] = {}
        self._looked: dict[int, Counters] = {}

    def poll(self) -> bool:
        """Returns whether the counters moved since this was last called."""
        self.recorder.poll()
        before, self._looked = self._looked, self.recorder.status
        return before != self._looked

    def look(self, now: float) -> bool:
        has_moved = self.poll()
        for group in self.groups:
            if group.pg_id is not None:
                group.look(self.recorder.status[group.pg_id], now)
        return has_moved

    def live_counters(self) -> list[Counters]:
        """Of its groups, and of those that were first used after the entries were last read."""
        unread = [counters for pg_id, counters in self.recorder.status.items() if pg_id not in self._seen]
        return [*(group.counters for group in self.groups), *unread]

    def has_unread_groups(self) -> bool:
        return not self._seen.issuperset(self.recorder.status)

    def moved_since_reading(self) -> set[int]:
        return {pg_id for pg_id, counters in self.recorder.status.items() if counters != self._read_at.get(pg_id)}

    def counters_at_reading(self, pg_id: int) -> Counters:
        return self._read_at.get(pg_id, Counters())

    def needs_entries(self) -> bool:
        """Whether a group is new, or has moved and cannot be followed by its counters."""
        moved = self.moved_since_reading()
        return self.has_unread_groups() or any(group.pg_id in moved and not group.trusted for group in self.groups)

    def wants_samples(self, is_main: bool) -> bool:
        """Beside the main backend, its latency is of no interest."""
        return is_main or self.needs_entries()

    def match_entries(self) -> dict[int, list[Entry]]:
        """Reads all the entries, and gives each group that has some its index."""
        self.recorder.poll()
        self._read_at = self.recorder.status
        # A destroyed world's reading must leave its successor's groups unread.
        if not all(group.is_destroyed for group in self.groups):
            self._seen.update(self.recorder.status)
        entries = self.recorder.entries() if self.recorder.status and self.groups else {}
        self.recorder.poll()
        self.match(entries)
        return entries

    def match(self, entries: dict[int, list[Entry]]) -> None:
        unclaimed = {entries[pg_id][-1].group_name: pg_id for pg_id in sorted(entries.keys() - self._claimed)}
        for group in self.groups:
            # Of two with one name, the later is the live one.
            if unclaimed.get(group.name, -1) > (-1 if group.pg_id is None else group.pg_id) and not group.is_destroyed:
                group.pg_id = unclaimed[group.name]
                self._claimed.add(group.pg_id)
