"""Reads the hook's recorder for the new NCCL backend: nccl2, and nccl-lazy, which is built from it.

An operation is seen to end only at its group's next call or its watchdog's next round. It is never seen to start.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from itertools import chain

from .entries import Entry, standing
from .groups import Place
from .hooked import Hooked, HookedGroup
from .host import Host, is_plainly_elsewhere
from .pristine import time
from .reader import add_frames
from .recorder import Counters, Dump
from .settings import Settings
from .timings import Timings, gpu_duration
from .watchdogs import ROUND_TAKES, Watchdog, find_watchdogs
from .wire import MAX_PEERS, MAX_TIMINGS, Json

# After a timeout PyTorch tries twice to dump, and then waits for its peers, 15 s each, before it ends the process.
_OUTLIVES_TIMEOUT = 50.0
_IDLE_AFTER = 3.0
_PARTNER_SEARCHES, _SHORT_RING, _SHORT_QUEUE = 16, 2048, 100
_DURATIONS_HOLD = 200.0  # longer than any period of sampling


class Nccl2Group(HookedGroup):
    """Its numbers are the backend's own count where there is one. The hook's would take in a second backend's calls."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.keeps_count = False
        outer = place.group._get_backend(sys.modules["torch"].device(place.device))
        # nccl-lazy keeps no count. The debug wrapper waits for its peers before the call is counted.
        with suppress(RuntimeError):
            self.keeps_count = not hasattr(outer, "wrapped_pg") and outer._get_sequence_number_for_group() >= 0
        self.trusted = self.keeps_count
        self.watchdog: Watchdog | None = None

    def count(self) -> int | None:
        backend = self.backend() if self.keeps_count else None
        return None if backend is None else int(backend._get_sequence_number_for_group())

    def communicator(self) -> int:
        """Its address, or 0."""
        with suppress(AttributeError, RuntimeError):
            return int(self.backend()._comm_ptr())
        return 0

    def has_failed(self) -> bool:
        with suppress(AttributeError, RuntimeError):
            return bool(self.backend().get_error().name != "SUCCESS")
        return False

    def read(self, entries: list[Entry], counters: Counters) -> None:
        if not self.keeps_count:
            super().read(entries, counters)
        elif self.backend() is None:
            op_id, count = self._known
            count += sum(entry.op_id > op_id and not entry.is_transfer for entry in entries)
            self._known = max(op_id, entries[-1].op_id), count
            self._number(count if self.is_shared else max(count, entries[-1].seq), len(standing(entries).unfinished))

    def _number(self, count: int, unfinished: int) -> None:
        # A group that connects at its first call counts that call only afterwards.
        self.enqueued = max(count, unfinished)
        self.completed = self.enqueued - unfinished

    def waits(self, entries: list[Entry]) -> list[Json]:
        """`entries` must hold all its unfinished operations that are still in the ring."""
        count, (queued, _, done) = self.count(), self.counters
        has_only_collectives = count == queued + 1
        if has_only_collectives and queued > done and (not entries or entries[0].op_id > done + 1):
            self._number(queued + 1, queued - done)
            return [self.unknown(done + 2)]  # It has left the ring.
        found = standing(entries) if entries else None
        collectives, transfers = (found.unfinished, found.transfers) if found else ([], [])
        waits = [self.pending(operation) for operation in (collectives[:1] + transfers)[:MAX_PEERS]]
        if count is not None and (count or collectives or self.pg_id is not None):
            self._number(count, len(collectives))
            for wait in waits[:1] if collectives else ():
                wait["seq"] = (self.completed or 0) + 1
        return waits


class Nccl2(Hooked):
    groups: list[Nccl2Group]  # type: ignore[assignment]

    def __init__(self, name: str, dump: Dump, settings: Settings) -> None:
        super().__init__(name, dump, settings)
        self._waits: list[Json] | None = None  # what entries have shown during this pause
        self._failed_at: float | None = None
        self._moved_at = self._search_at = 0.0
        self._search_after = 1.0  # Each search that leaves a watchdog missing doubles it.
        self._timed_share: float | None = None
        self._timed_at, self._timed_until_ns = 0.0, 0
        self._partner_searches = _PARTNER_SEARCHES

    def new_group(self, place: Place) -> Nccl2Group:
        self._search_at, self._search_after = 0.0, 1.0
        return Nccl2Group(place)

    def look(self, now: float) -> bool:
        self.recorder.poll()
        matched = {group: group.pg_id for group in self.groups if group.pg_id is not None}
        moved = [group for group, pg_id in matched.items() if self.recorder.status[pg_id] != group.counters]
        # A call moves the counters just before it is counted, so the count may still catch up when they are at rest.
        counts = {group: group.count() for group in moved or matched}
        has_moved = self.poll()
        for group, count in counts.items():
            group.look(self.recorder.status[matched[group]], now, count)
        if has_moved:
            self._moved_at = now
        if has_moved and self._failed_at is None:
            self._waits = None
        self._look_at_watchdogs(now)
        return has_moved

    def look_for_partners(self) -> None:
        """Calls that a group's count of collectives lacks are transfers. A few short readings show with whom."""
        sending = [each for each in self.groups if each.keeps_count and each.counters.queued > (each.enqueued or 0) + 1]
        unfinished = sum(each.counters.queued - each.counters.done for each in self.groups)
        if sending and self._partner_searches and self._settings.ring <= _SHORT_RING and unfinished <= _SHORT_QUEUE:
            self._partner_searches -= 1
            self.recorder.unfinished_entries(with_frames=False)
        super().look_for_partners()

    def _look_at_watchdogs(self, now: float) -> None:
        active = self._active(now)
        for group in active:
            if group.watchdog:
                group.watchdog.look(group.in_flight, now)
        # A group that is reconfigured gets a new thread. Under blocking wait there is none.
        lacking = [group for group in active if group.watchdog is None or group.watchdog.is_stuck(now)]
        if lacking and now >= self._search_at and not self._settings.blocking_wait:
            by_communicator = {group.communicator(): group for group in lacking}
            found = find_watchdogs(by_communicator.keys() - {0})
            for communicator, watchdog in found.items():
                by_communicator[communicator].watchdog = watchdog
            self._search_after *= 1 if len(found) == len(lacking) else 2
            self._search_at = now + self._search_after
        self.is_unwatched = any(group.watchdog and group.watchdog.is_stuck(now) for group in active)

    def _active(self, now: float) -> list[Nccl2Group]:
        used = [group for group in self.groups if group.counters.done >= 0]
        return [group for group in used if group.in_flight or now - group.used_at < _IDLE_AFTER]

    def next_look(self, now: float) -> float | None:
        """Just after the next round of the watchdog that has gone unwatched longest."""
        watchdogs = [group.watchdog for group in self._active(now) if group.watchdog and group.watchdog.due > now]
        if not watchdogs or self._has_durations(now) or now - self._moved_at >= _IDLE_AFTER:
            return None
        return min(watchdogs, key=lambda watchdog: watchdog.watched_at).due + ROUND_TAKES

    def has_completed(self) -> bool:
        return any(counters.done >= 0 for counters in self.live_counters())

    def outlives_timeout(self, now: float) -> bool:
        """A timeout frees the training thread, which runs on until PyTorch ends the process."""
        if not self._waits or not any(group.has_failed() for group in self.groups):
            self._failed_at = None
            return False
        self._failed_at = self._failed_at or now
        return now - self._failed_at < _OUTLIVES_TIMEOUT

    def _has_durations(self, now: float) -> bool:
        return self._timed_share is not None and now - self._timed_at < _DURATIONS_HOLD

    def communicating(self, host: Host, now: float) -> float | None:
        """Groups' rounds fall at different moments, so their shares are added. Too high a share blames nobody."""
        if self._settings.blocking_wait:
            return super().communicating(host, now)
        active = self._active(now)
        if now - self._moved_at >= _IDLE_AFTER:
            return bool(self._waits) if self._waits is not None else any(group.in_flight for group in active)
        if self._has_durations(now):
            return self._timed_share
        watchdogs = [group.watchdog for group in active if group.watchdog]
        return min(sum(each.busy_share for each in watchdogs), 1) if len(watchdogs) == len(active) else None

    def forget_pause(self) -> None:
        self._waits = None

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        if self._waits is None:
            self._waits = self._read_waits(now)
        # With no watchdog, an operation that nobody waits for is not seen to end.
        return [] if self._settings.blocking_wait and is_plainly_elsewhere(stack) else self._waits

    def _read_waits(self, now: float) -> list[Json]:
        entries = short = self.recorder.unfinished_entries(self._settings.can_name_frames)
        self.match(short)
        if self._needs_all_entries(short):
            with_frames = {entry.fields["record_id"]: entry for entry in chain(*short.values())}
            entries = {
                pg_id: [with_frames.get(entry.fields["record_id"], entry) for entry in own]
                for pg_id, own in self.read().items()
            }
        waits = []
        for group in self.groups:
            own = []
            if group.pg_id is not None:
                group.look(self.recorder.status[group.pg_id], now, group.count())
                own = entries.get(group.pg_id, [])
            waits += group.waits(own)
        add_frames(waits, short)
        return waits

    def _needs_all_entries(self, unfinished: dict[int, list[Entry]]) -> bool:
        """For a group with no count, or to tell a wait from a call that raised an error and has been passed."""
        moved, status = self.moved_since_reading(), self.recorder.status
        return (
            self.has_unread_groups()
            or any(not group.keeps_count and group.pg_id in moved for group in self.groups)
            or any(own[0].op_id < status.get(pg_id, Counters()).done for pg_id, own in unfinished.items())
        )

    def _lacks_numbers(self) -> bool:
        """Where a group has no count, a first send would put its numbers out until the entries were read."""
        has_unmatched_moves = not self._claimed.issuperset(self.moved_since_reading())
        return has_unmatched_moves or self.has_unread_groups() or not all(group.keeps_count for group in self.groups)

    def wants_samples(self, is_main: bool) -> bool:
        """Without timing, entries tell how long an operation was queued, which is no latency."""
        return self._settings.timed or self._lacks_numbers()

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        if self._lacks_numbers():
            counts = {group: group.count() for group in self.groups if group.pg_id is None}
            by_group = self.read()
            for group, count in counts.items():
                if count and group.pg_id is None:  # A whole ring of other calls has come since its last.
                    group.enqueued = group.completed = count
        else:
            by_group = self.recorder.entries(newest=2 * MAX_TIMINGS)
        if self._settings.timed and by_group:
            newest = sorted(chain(*by_group.values()), key=lambda entry: entry.fields["record_id"])[-2 * MAX_TIMINGS :]
            timings.add(newest, "gpu_timing", gpu_duration, now)
            self._note_share(newest, now)

    def _note_share(self, entries: list[Entry], now: float) -> None:
        """The share of the time since the last sample, or as far back as these go, in which operations ran."""
        since, until = max(self._timed_until_ns, entries[0].fields["time_created_ns"]), int(time() * 1e9)
        ended = [entry for entry in entries if (entry.fields.get("time_discovered_completed_ns") or 0) > since]
        # Each part of a batch has the whole batch's duration.
        durations = {(entry.fields["pg_id"], entry.seq, gpu_duration(entry) or 0) for entry in ended}
        seconds = sum(duration for _, _, duration in durations)
        if seconds and until > since:
            self._timed_share = min(seconds / ((until - since) / 1e9), 1)
            self._timed_at, self._timed_until_ns = now, until
