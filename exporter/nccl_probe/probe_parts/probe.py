"""Turns looks at the recorders and the host into records. The time is an argument."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from .backends import Readers
from .bookkeeper import Bookkeeper
from .gpu import own_gpu
from .groups import Group
from .hooks import Hooks
from .host import Host, joining_arguments
from .pace import Attempt, Pace
from .procfs import measure_work, stat_fields
from .reader import Reader, Trouble
from .settings import Settings
from .sockets import own_sockets
from .timings import Timings
from .traffic import Traffic
from .waits import FED_OPS, PastWaits, loads_or_saves, seems_to_await_input
from .wire import MAX_GROUPS, MAX_NOTES, Json
from .world import World, basic_identity, joining_identity

TICK = 0.4
FROZEN_AFTER = 3.0
# Entries are sampled this often for each thousand in the ring, and more often just after a group's first use.
SAMPLE_EVERY, WARM_UP_SAMPLE_EVERY, WARM_UP = 20.0, 2.0, 8.0
# Reading more than this would pause a healthy rank for over a fifth of a second.
MOST_SAMPLED = 8192


class Probe:
    def __init__(self, c10d: Any, settings: Settings, main_thread: int, hooks: Hooks) -> None:
        self._c10d, self._settings = c10d, settings
        self._host = Host(main_thread)
        self.pace = Pace(self._host, settings, hooks)
        self.bookkeeper = Bookkeeper(self._host, hooks)
        self._world: World | None = None
        self._readers = Readers(c10d, settings)
        self._groups: list[Group] = []  # They outlive their world, so that its last numbers stay.
        self._timings = Timings()
        self._traffic = Traffic()
        self.record: Json = {"pid": os.getpid(), "start_ticks": int(stat_fields("self")[19])}
        self._progress: float | None = None
        self._pauses: list[tuple[float, float]] = []
        self._past_waits = PastWaits()
        self._is_feed_pause = False  # it awaits input, or waits to be fed
        self._calls_begun: int | None = None
        self._groups_used = self._unrecorded_moves = 0
        self._communication_unseen_since: float | None = None
        self._side_notes: list[str] = []
        self._has_joined = False
        self._joining: list[Json] = []  # the wait for the other ranks, before there is a first world
        self._warm_until = self._sampled_at = self._ticked = self._communicating = self._feeding = 0.0
        self._joined_at = self._looked_at = 0.0

    def tick(self, now: float) -> None:
        # The first look can come long after the group was made, and tells nothing of when that was.
        last_look, self._looked_at = self._looked_at or None, now
        if self._world and not self._world.is_current():
            self._leave_world(now)
        if not self._world and self._c10d.is_initialized():
            self._join_world(last_look, now)
        elif self._world and self._world.was_resized():
            self._begin_attempt(self._world, last_look, now)
        if not self._world:
            self._look_at_joining(now)
            return
        self._world.refresh()
        self._groups = self._world.groups
        if self._moved(self._world, now):
            self._note_progress(now)
        used = sum(len(reader.recorder.status) for reader in self._active())
        if used > self._groups_used:
            self._warm_until = now + WARM_UP
        self._groups_used = used
        self._count_communication(now)
        self._ticked = now

    def _active(self) -> list[Reader[Any]]:
        return self._world.readers if self._world else []

    def _main_reader(self) -> Reader[Any] | None:
        """That of the default group, if it works."""
        return next((reader for reader in self._active() if self._world and reader is self._world.main), None)

    def _look_at_joining(self, now: float) -> None:
        """The job's own timeout tells the daemon how long a start may take."""
        arguments = None if self._has_joined else joining_arguments()
        identity = arguments and joining_identity(arguments)
        self._joining = []
        if arguments and identity:
            self.record.update(identity)
            self._joined_at = self._joined_at or now
            timeout = arguments["timeout"]
            self._joining = [{"op": "unknown", "timeout": timeout and timeout.total_seconds()}]

    def _join_world(self, last_look: float | None, now: float) -> None:
        self._world = World(self._c10d, self._readers)
        self._begin_attempt(self._world, last_look, now)

    def _begin_attempt(self, world: World, last_look: float | None, now: float) -> None:
        self.record.update(world.identity, joined=last_look, has_rejoined=self._has_joined, first_progress=None)
        self._has_joined, self._joining = True, []
        self.pace.attempt = Attempt(world)
        self._progress = self._calls_begun = None
        self._unrecorded_moves = 0
        self._ticked = self._sampled_at = self._joined_at = now

    def _leave_world(self, now: float) -> None:
        readers, self._world = self._active(), None
        if self.pace.attempt:
            self.pace.attempt.account.has_finished = True  # A forked rank has no last words in which to say so.
        for reader in readers:
            reader.look(now)
            reader.forget_pause()
        self._read_last_numbers(readers)

    def _read_last_numbers(self, readers: list[Reader[Any]]) -> None:
        for reader in readers:
            if self._ring_length(reader) <= MOST_SAMPLED:
                reader.read_last_numbers()

    def _moved(self, world: World, now: float) -> bool:
        readers = world.readers
        if any(reader.outlives_timeout(now) for reader in readers):
            return False
        if [reader for reader in readers if reader.look(now)]:
            self._calls_begun = None
            # Waiting in the very first collective is still start-up.
            return any(reader.has_completed() for reader in readers)
        before, self._calls_begun = self._calls_begun, world.calls_begun()
        has_moved = before not in (None, self._calls_begun) and (self._progress is not None or self._calls_begun > 2)
        self._unrecorded_moves += has_moved
        return has_moved

    def next_look(self, now: float) -> float | None:
        """When a tick would tell most, if that matters."""
        return min(filter(None, (reader.next_look(now) for reader in self._active())), default=None)

    def _note_progress(self, now: float) -> None:
        # Waits for input have no rhythm to learn, and must not make the job's real hangs page later.
        if self._progress is not None and now - self._progress > FROZEN_AFTER and not self._is_feed_pause:
            recent = [pause for pause in self._pauses if now - pause[1] < 3600]
            self._pauses = sorted([*recent, (round(now - self._progress, 1), now)], reverse=True)[:4]
        if self._progress is None:
            self.record["first_progress"] = now
        self._progress, self._is_feed_pause = now, False
        if self.pace.attempt:
            self.pace.attempt.account.moves += 1
            self.pace.attempt.account.is_blocked = False
        self._past_waits.end_pause()
        self._host.note_progress()
        self._traffic.forget()
        for reader in self._active():
            reader.forget_pause()
            reader.look_for_partners()
        # Only now is the rank's own GPU sure to have a context, and the driver seen to answer.
        if "gpu_uuid" not in self.record and self._world and self._has_used_gpu():
            self.record["gpu_uuid"] = None
            with suppress(OSError):
                self.record["gpu_uuid"] = own_gpu(self._world.bound_gpu)

    def _has_used_gpu(self) -> bool:
        on_gpu = [reader for reader in self._active() if reader.is_nccl]
        return any(reader.has_completed() for reader in on_gpu) if on_gpu else self.record["backend"] != "gloo"

    def _count_communication(self, now: float) -> None:
        main = self._main_reader()
        if main is None:
            share: float | None = self.record["backend"] != "nccl" and self._host.held_up(in_flight=False)
        else:
            # A backend such as nccl-lazy leaves later groups to another reader.
            alike = [reader for reader in self._active() if reader is main or (reader.is_nccl and main.is_nccl)]
            shares = [reader.communicating(self._host, now) for reader in alike]
            share = None if None in shares else min(sum(filter(None, shares)), 1)
        self._communication_unseen_since = (self._communication_unseen_since or now) if share is None else None
        elapsed = min(now - self._ticked, 3 * TICK)
        self._communicating += (share or 0) * elapsed
        if self.pace.attempt:
            self.pace.attempt.note_communication(share, elapsed)
        if self._progress is not None and (share or 0) < 1 and self._host.feeds():
            self._feeding += (1 - (share or 0)) * elapsed

    def _ring_length(self, reader: Reader[Any]) -> int:
        """Roughly, without reading it."""
        recorded = sum(max(counters.queued, 0) for counters in reader.recorder.status.values())
        return min(self._settings.ring or recorded, max(recorded, reader.recorder.length))

    def _sampled(self) -> list[Reader[Any]]:
        main = self._main_reader()
        return [each for each in self._active() if each.recorder.status and each.wants_samples(each is main)]

    def sampling_period(self, now: float) -> float:
        """0 while the rank stands still, or sampling costs too much. Periods divide each other, so ranks keep step."""
        if not self._world or self._progress is None or now - self._progress >= FROZEN_AFTER:
            return 0
        if any(reader.has_unread_groups() for reader in self._active()):
            return WARM_UP_SAMPLE_EVERY
        lengths = [length for length in map(self._ring_length, self._sampled()) if length <= MOST_SAMPLED]
        if not lengths:
            return 0
        period = WARM_UP_SAMPLE_EVERY if now < self._warm_until else SAMPLE_EVERY
        period *= next(scale for scale in (1, 2, 4, 8) if max(lengths) <= 1024 * scale)
        # With long steps, the turn may keep falling between two of them.
        return period if now - self._sampled_at < 2 * period else TICK

    def sample(self, now: float, seconds: float) -> None:
        """Reads entries for latency, and for numbers that counters cannot give. It may take `seconds`."""
        if not self._world or not self._world.is_current():
            return
        self._sampled_at, main = now, self._main_reader()
        for reader in self._sampled():
            if self._ring_length(reader) <= MOST_SAMPLED or reader.has_unread_groups():
                reader.sample(self._timings, now, seconds if reader is main else 0)

    def _limit(self, world: World) -> Trouble | None:
        """Why there are no sequence numbers."""
        main = self._main_reader()
        is_silent = main and not main.may_stay_empty and not self._groups_used and self._unrecorded_moves
        return world.limit() or (Trouble("recorder_off", "the Flight Recorder is off") if is_silent else None)

    def _note_troubles(self, world: World) -> None:
        """In the record itself, so that they outlive the world."""
        limit, others = self._limit(world), world.side_troubles()
        trouble = limit or next(iter(others), None)
        self._side_notes = [f"some groups have no sequence numbers: {each.text}" for each in others[:3]]
        self.record.update(limit=limit and limit.text, trouble=trouble and trouble.kind)

    def _notes(self, now: float) -> list[str]:
        notes = [
            self._settings.note,
            self.pace.failure,
            self.bookkeeper.failure,
            *self._side_notes,
            *[each.note for each in self._active() if each.note][:2],
        ]
        if any(self._ring_length(reader) > MOST_SAMPLED for reader in self._sampled()):
            notes.append(f"latency is not sampled, as reading over {MOST_SAMPLED} recorder entries would pause the job")
        if self._hides_communication(now):
            notes.append("time in communication is not measured, as NCCL's watchdog threads cannot be seen")
        return list(filter(None, notes))[:MAX_NOTES]

    def _hides_communication(self, now: float) -> bool:
        """A new group's watchdog takes a moment to find."""
        return now - (self._communication_unseen_since or now) >= FROZEN_AFTER

    def describe(self, now: float) -> Json:
        """The record to publish."""
        has_begun = self._progress is not None
        if now - (self._progress or self._joined_at) < FROZEN_AFTER:
            return self._record(now)
        stack, transfers = self._host.describe(now)
        pending = list(self._joining)
        if self._world and self._world.is_current():
            for reader in self._active():
                # Before the first collective has ended, the job may not even have chosen its GPU.
                pending += reader.pending(stack, now, may_read=has_begun)
            recorded = [(each["op"], each.get("peer")) for each in pending]
            by_stack = map(self._world.pending_transfer, transfers)
            pending += [each for each in by_stack if (each["op"], each["peer"]) not in recorded]
        self._note_wait(stack, pending, now)
        return dict(
            self._record(now),
            stack=stack,
            timeout=self._world.timeout if self._world and self._world.is_current() else None,
            work=dict(measure_work(), socket_bytes=self._traffic.total(own_sockets())) if has_begun else None,
            pending=pending[: 2 * MAX_GROUPS],
            unwatched=any(reader.is_unwatched for reader in self._active()),
        )

    def _note_wait(self, stack: Json, pending: list[Json], now: float) -> None:
        is_blocked = bool(pending or stack["blocked"])
        if self.pace.attempt:
            self.pace.attempt.account.is_blocked = is_blocked
        if is_blocked:
            first = min(pending, key=lambda each: each.get("order") or 0, default={"op": ""})
            self._is_feed_pause = first["op"] in FED_OPS
            return
        places = [(file, function) for file, function, _ in stack["frames"]]
        self._is_feed_pause |= seems_to_await_input(places, stack["words"]) and not loads_or_saves(places)
        lines = [(file, line) for file, _, line in stack["frames"]]
        waited, longest = self._past_waits.look(lines, self._progress or self._joined_at, now)
        stack.update(waited=round(waited, 1), longest_wait=round(longest, 1))

    def last_words(self, now: float) -> Json:
        """The record at exit."""
        self.tick(now)
        self._read_last_numbers(self._active())
        if self.pace.attempt:
            self.pace.attempt.account.has_finished = not hasattr(sys, "last_value")  # An uncaught error sets it.
        return self._record(now)

    def record_of_failure(self, reason: str, now: float) -> Json:
        """The last record of a probe that gives up, perhaps before it could read torch's tables at all."""
        identity = {} if "rank" in self.record else basic_identity(self._c10d)
        return dict(self.record, **identity, written=now, off=reason)

    def _record(self, now: float) -> Json:
        if self._world:
            self._note_troubles(self._world)
        shown = set(sorted(self._groups, key=lambda group: -group.used_at)[:MAX_GROUPS])
        return dict(
            self.record,
            written=now,
            notes=self._notes(now),
            progress=self._progress,
            pauses=[length for length, ended in self._pauses if now - ended < 3600],
            communication_seconds=round(self._communicating, 2),
            feeding_seconds=round(self._feeding, 2),
            activity_seconds=self.pace.totals(),
            account=self.pace.attempt.account.describe() if self.pace.attempt and not self.bookkeeper.failure else None,
            hides_communication=self._hides_communication(now),
            groups=[group.describe() for group in self._groups if group in shown],
            groups_left_out=len(self._groups) - len(shown),
            timing_batch=self._timings.batch,
            timings=self._timings.recent(now),
        )
