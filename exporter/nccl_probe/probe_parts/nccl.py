"""Reads the old NCCL backend's recorder. Counters give the numbers; entries are read only where they cannot."""

from __future__ import annotations

from itertools import chain

from .driver import count_watchdogs, driver_answers
from .entries import Entry, standing
from .gpu import bind_thread
from .groups import Group, Place
from .host import Host, is_plainly_elsewhere
from .pristine import sleep
from .reader import Reader, Trouble, add_frames
from .recorder import Counters, Dump
from .settings import Settings
from .timings import Timings, gpu_duration
from .wire import MAX_PEERS, MAX_TIMINGS, Json

# The watchdog notices an end up to 0.1 s late: on average, this late.
_WATCHDOG_LAG = 0.05
_FIRST_REREAD = 5.0  # Each later one waits twice as long.


class NcclGroup(Group):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.pg_id: int = self.backend().uid
        self.issued = 0  # collectives that the host has begun to call, those captured in a CUDA graph included
        self.issued_at = 0.0
        self._mark = (0, 0)  # an unfinished transfer's number, and the collectives that came before it

    def look(self, counters: Counters, now: float) -> None:
        backend, before, (queued, _, done) = self.backend(), self.counters, counters
        if backend is not None:
            issued = backend._get_sequence_number_for_group()
        else:
            issued = self.issued if self.mixed else max(self.issued, queued)
        # Collectives alone give numbers that only rise, and that keep up with the host's own count.
        keeps_up = max(before.queued, self.issued - 1) <= max(queued, 0)
        self.mixed = self.mixed or not (keeps_up and done <= queued <= issued)
        if issued != self.issued:
            self.issued, self.issued_at = issued, now
        if counters != before:
            self.counters, self.used_at = counters, now
        if self.mixed:
            self.enqueued, self.completed = issued, max(self.completed or 0, self._surely_completed())
        elif issued:
            self.enqueued, self.completed = max(queued, 0), max(done, self.completed or 0)

    def _surely_completed(self) -> int:
        """With transfers in the group: a lower bound while it is busy, and exact once it is idle."""
        queued, _, done = self.counters
        if queued == done:
            return self.issued if self.used_at >= self.issued_at else 0
        # A number above the count of collectives is a transfer's.
        transfer, collectives = self._mark
        is_passed = done >= transfer and done > self.issued
        if queued > self.issued and (is_passed or not transfer):
            self._mark = (queued, self.issued)
        return collectives if is_passed else done if done <= self.issued else 0

    def is_launching(self) -> bool:
        """Whether the host has begun a collective that the watchdog has yet to be given, as when it connects."""
        queued = self.counters.queued
        return (self.issued == 1 and queued != 1) if self.mixed else self.issued == max(queued, 0) + 1

    def pending_by_counters(self) -> list[Json]:
        if not self.in_flight or (not self.mixed and self.completed == self.enqueued):
            return []
        if self.mixed:
            return [self.unknown(None)]
        _, started, done = self.counters
        return [dict(self.unknown((self.completed or 0) + 1), started=started > done if started >= 0 else None)]

    def pending_by_entries(self, entries: list[Entry], host_is_blocked: bool) -> list[Json]:
        found = standing(entries, self.counters.queued)
        self.mixed = self.mixed or found.mixed
        self.completed = self.issued if self.mixed and not found.unfinished else found.completed
        unfinished = [each for each in found.unfinished[:1] + found.transfers if host_is_blocked or not each.launching]
        return [self.pending(operation) for operation in unfinished[:MAX_PEERS]]

    def is_still_in_flight(self, later: Counters) -> bool:
        return later.done != self.counters.queued if self.mixed else later.done < self.counters.queued


class Nccl(Reader[NcclGroup]):
    def __init__(self, name: str, dump: Dump, settings: Settings) -> None:
        super().__init__(name, dump, settings)
        self._enqueued_at = 0.0
        self._is_bound = False
        self._read: list[Json] | None = None  # what entries have shown during this pause
        self._reread_at, self._reread_after = 0.0, _FIRST_REREAD

    @property
    def trouble(self) -> Trouble | None:
        if self._settings.blocking_wait:  # Any later group may be made under it.
            return Trouble("unsafe", "TORCH_NCCL_BLOCKING_WAIT removes the thread that counts completions")
        return super().trouble

    def new_group(self, place: Place) -> NcclGroup:
        return NcclGroup(place)

    def look(self, now: float) -> bool:
        self.recorder.poll()
        status = {group: self.recorder.status.get(group.pg_id, Counters()) for group in self.groups}
        moved = [group for group, counters in status.items() if counters != group.counters]
        if any(status[group].queued != group.counters.queued for group in moved):
            self._enqueued_at = now
        for group in moved or self.groups:
            group.look(status[group], now)
        return bool(moved)

    def has_completed(self) -> bool:
        return any(group.counters.done > 0 for group in self.groups)

    def communicating(self, host: Host, now: float) -> bool:
        """One sample of whether an operation runs (with timing), or is unfinished (without)."""
        busy = [group for group in self.groups if group.in_flight]
        if not busy or any(group.counters.started >= 0 for group in self.groups):
            return any(group.counters.started > group.counters.done for group in busy)
        # Otherwise the watchdog's lag would hide up to 0.1 s of each gap, which is all that a late host leaves.
        sleep(_WATCHDOG_LAG)
        self.recorder.poll()
        return any(group.is_still_in_flight(self.recorder.status[group.pg_id]) for group in busy)

    def forget_pause(self) -> None:
        self._read, self._reread_after, self.is_unwatched = None, _FIRST_REREAD, False

    def pending(self, stack: Json, now: float, may_read: bool) -> list[Json]:
        # One collective captured in a CUDA graph looks the same, until the next is enqueued.
        launching = [each for each in self.groups if each.is_launching() and each.issued_at >= self._enqueued_at]
        stack["launching"] = bool(launching)
        if not may_read:
            pending = self._by_counters()
        elif self._read is None or (self._may_have_started_since() and now >= self._reread_at):
            self._reread_after *= 1 if self._read is None else 2
            self._read, self._reread_at = None, now + self._reread_after
            pending = self._unfinished(stack)
        else:
            pending = self._read
        for group in launching if stack["blocked"] else ():
            group.enqueued, group.completed = group.issued, min(group.completed or 0, group.issued - 1)
            if not any(each.get("group") == group.label for each in pending):
                pending = [*pending, group.unknown(group.issued)]
        return pending

    def _by_counters(self) -> list[Json]:
        return [pending for group in self.groups for pending in group.pending_by_counters()]

    def _may_have_started_since(self) -> bool:
        """The counter of starts only rises, so beside transfers a start need not move it."""
        starts = {pending.get("started") for pending in self._read or ()}
        return starts == {False} and any(group.mixed for group in self.groups)

    def _unfinished(self, stack: Json) -> list[Json]:
        by_counters = self._by_counters()
        # Level counters can hide an operation: a transfer that a later one has passed, or that shares its number.
        may_hide = any(group.mixed for group in self.groups) or not (is_plainly_elsewhere(stack) or stack["launching"])
        if not by_counters and (stack["blocked"] or not may_hide):
            return []
        has_lost_watchdog = count_watchdogs() < len(self.groups)
        answers = None if has_lost_watchdog else self._may_read()
        self.is_unwatched = has_lost_watchdog or answers is False
        if not answers:
            # A watchdog can only be held up by work that is unfinished.
            return by_counters or ([{"op": "unknown"}] if answers is False else [])
        self._read = self._read_entries(stack["blocked"])
        return self._read

    def _read_entries(self, host_is_blocked: bool) -> list[Json]:
        entries = short = self.recorder.unfinished_entries(self._settings.can_name_frames)
        # The short form lacks the entries that close finished batches, and cannot show that a group is idle after all.
        if any(
            group.mixed or (entries[group.pg_id][-1].p2p_seq if group.pg_id in entries else group.in_flight)
            for group in self.groups
        ):
            entries = self.recorder.entries()
        # The host can be so far ahead of the GPU that the oldest unfinished operations have left the ring.
        is_far_ahead = 2 * sum(not entry.done for entry in chain(*entries.values())) > self._settings.ring
        pending = []
        for group in self.groups:
            own = entries.get(group.pg_id)
            is_lost = (
                own and is_far_ahead and not group.mixed and own[0].seq > (group.completed or 0) + 1 and not own[0].done
            )
            pending += (
                group.pending_by_entries(own, host_is_blocked) if own and not is_lost else group.pending_by_counters()
            )
        add_frames(pending, short)
        return pending

    def _may_read(self) -> bool | None:
        answers = driver_answers()
        if answers and not self._is_bound:
            self._is_bound = bind_thread()
            return driver_answers() if self._is_bound else None
        return answers

    def wants_samples(self, is_main: bool) -> bool:
        """Without timing, entries tell how long an operation was queued, which is no latency."""
        return self._settings.timed

    def sample(self, timings: Timings, now: float, seconds: float) -> None:
        if self._may_read():
            newest = self.recorder.entries(newest=2 * MAX_TIMINGS)
            timings.add(chain(*newest.values()), "gpu_timing", gpu_duration, now)
