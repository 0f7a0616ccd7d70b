"""Turns looks at the recorders and the host into records. The time is an argument."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from .gloo import Gloo, GlooGroup
from .gpu import own_gpu
from .groups import Group
from .host import Host
from .nccl import Nccl, NcclGroup
from .procfs import measure_work, stat_fields
from .settings import Settings, torch_version
from .sockets import own_sockets
from .timings import Timings
from .traffic import Traffic
from .wire import MAX_GROUPS, Json, clean
from .world import World

TICK = 0.4
FROZEN_AFTER = 3.0
# Entries are sampled this often for each thousand in the ring, and more often just after a group's first use.
SAMPLE_EVERY, WARM_UP_SAMPLE_EVERY, WARM_UP = 20.0, 2.0, 8.0
# Reading more than this would pause a healthy rank for over a fifth of a second.
MOST_SAMPLED = 8192


class Probe:
    def __init__(self, c10d: Any, settings: Settings, main_thread: int) -> None:
        self._c10d, self._settings = c10d, settings
        self._host = Host(main_thread)
        self._world: World | None = None
        self._nccl: Nccl | None = None
        self._gloo: Gloo | None = None
        self._groups: list[Group] = []  # They outlive their world, so that its last numbers stay.
        self._timings = Timings()
        self._traffic = Traffic()
        self.record: Json = {"pid": os.getpid(), "start_ticks": int(stat_fields("self")[19])}
        self._progress: float | None = None
        self._pauses: list[tuple[float, float]] = []
        self._calls_begun: int | None = None
        self._groups_used = 0
        self._warm_until = self._sampled_at = self._ticked = self._communicating = self._joined_at = 0.0

    def tick(self, now: float) -> None:
        if self._world and not self._world.is_current():
            self._leave_world(now)
        if not self._world and self._c10d.is_initialized():
            self._join_world(now)
        if not self._world:
            return
        self._follow_groups(self._world)
        if self._moved(self._world, now):
            self._note_progress(now)
        used = sum(len(backend.recorder.status) for backend in self._backends())
        if used > self._groups_used:
            self._warm_until = now + WARM_UP
        self._groups_used = used
        if self._is_communicating():
            self._communicating += min(now - self._ticked, 3 * TICK)
        self._ticked = now

    def _backends(self) -> list[Nccl | Gloo]:
        return [backend for backend in (self._nccl, self._gloo) if backend]

    def _join_world(self, now: float) -> None:
        torch = sys.modules["torch"]
        native = torch._C._distributed_c10d
        if self._why_not("nccl") is None:
            self._nccl = Nccl(native._dump_nccl_trace, self._settings)
        if self._why_not("gloo") is None:
            self._gloo = self._gloo or Gloo(native._dump_fr_trace)
        self._world = World(self._c10d, [name for name in ("nccl", "gloo") if self._why_not(name) is None])
        self.record.update(self._world.identity, torch=clean(torch.__version__))
        self._progress = self._calls_begun = None
        self._ticked = self._sampled_at = self._joined_at = now

    def _leave_world(self, now: float) -> None:
        """NCCL's entries are not read now: their events may have gone with the groups."""
        if self._nccl and self._nccl.groups:
            self._nccl.look(now)
        self._read_last_gloo_numbers()
        self._world = self._nccl = None

    def _read_last_gloo_numbers(self) -> None:
        if self._gloo and self._ring_length(self._gloo) <= MOST_SAMPLED:
            self._gloo.read()

    def _follow_groups(self, world: World) -> None:
        world.refresh()
        if self._nccl and self._why_not("nccl"):  # A later group may be made under other settings.
            self._nccl = None
        self._groups = world.groups
        if self._nccl:
            self._nccl.groups = [group for group in world.groups if isinstance(group, NcclGroup)]
        if self._gloo:
            self._gloo.groups = [group for group in world.groups if isinstance(group, GlooGroup)]

    def _why_not(self, backend: str) -> str | None:
        """Why this backend's recorder cannot be read, or is not safe to."""
        torch = sys.modules["torch"]
        if backend not in ("nccl", "gloo"):
            return f"the {backend} backend has no recorder"
        dump, needed = ("_dump_nccl_trace", "2.5") if backend == "nccl" else ("_dump_fr_trace", "2.8")
        if torch_version() < (2, 5) or not hasattr(torch._C._distributed_c10d, dump):
            return f"sequence numbers on {backend} need torch {needed} or later"
        if backend == "nccl" and getattr(torch.version, "hip", None):
            return "on ROCm, reading the recorder takes each communicator's lock"
        if backend == "nccl" and self._settings.blocking_wait:
            return "TORCH_NCCL_BLOCKING_WAIT removes the thread that counts completions"
        return None

    def _moved(self, world: World, now: float) -> bool:
        if [backend for backend in self._backends() if backend.groups and backend.look(now)]:
            self._calls_begun = None
            # Waiting in the very first collective is still start-up.
            unread = self._gloo.unread() if self._gloo else []
            return any(counters.done > 0 for counters in (*(group.counters for group in self._groups), *unread))
        before, self._calls_begun = self._calls_begun, world.calls_begun()
        return before not in (None, self._calls_begun) and (self._progress is not None or self._calls_begun > 2)

    def _note_progress(self, now: float) -> None:
        if self._progress is not None and now - self._progress > FROZEN_AFTER:
            recent = [pause for pause in self._pauses if now - pause[1] < 3600]
            self._pauses = sorted([*recent, (round(now - self._progress, 1), now)], reverse=True)[:4]
        self._progress = now
        self._host.note_progress()
        self._traffic.forget()
        for backend in self._backends():
            backend.forget_pause()
        # Only now is the rank's own GPU sure to have a context, and the driver seen to answer.
        if "gpu_uuid" not in self.record and self._world and self._has_used_gpu():
            self.record["gpu_uuid"] = None
            with suppress(OSError):
                self.record["gpu_uuid"] = own_gpu(self._world.bound_gpu)

    def _has_used_gpu(self) -> bool:
        if self._nccl and self._nccl.groups:
            return any(group.counters.done > 0 for group in self._nccl.groups)
        return bool(self.record["backend"] != "gloo")

    def _is_communicating(self) -> bool:
        if self.record["backend"] == "nccl":
            return bool(self._nccl and self._nccl.communicating())
        return self._host.held_up(bool(self._gloo and self._gloo.in_flight()))

    def _ring_length(self, backend: Nccl | Gloo) -> int:
        """Roughly, without reading it."""
        recorded = sum(max(counters.queued, 0) for counters in backend.recorder.status.values())
        return min(self._settings.ring or recorded, max(recorded, backend.recorder.length))

    def _sampled(self) -> list[Nccl | Gloo]:
        """Without timing, NCCL's entries tell how long an operation was queued, which is no latency."""
        # Beside NCCL, gloo's latency is of no interest, so it is read only where its counters cannot be followed.
        needs_gloo = self._gloo and (self.record["backend"] == "gloo" or self._gloo.needs_entries())
        wanted = [self._gloo if needs_gloo else None, self._nccl if self._settings.timed else None]
        return [backend for backend in wanted if backend and backend.groups and backend.recorder.status]

    def sampling_period(self, now: float) -> float:
        """0 while the rank stands still, or sampling costs too much. Periods divide each other, so ranks keep step."""
        if not self._world or self._progress is None or now - self._progress >= FROZEN_AFTER:
            return 0
        if self._gloo and self._gloo.groups and self._gloo.unread():
            return WARM_UP_SAMPLE_EVERY
        lengths = [length for length in map(self._ring_length, self._sampled()) if length <= MOST_SAMPLED]
        if not lengths:
            return 0
        period = WARM_UP_SAMPLE_EVERY if now < self._warm_until else SAMPLE_EVERY
        period *= next(scale for scale in (1, 2, 4, 8) if max(lengths) <= 1024 * scale)
        # With long steps, the turn may keep falling between two of them.
        return period if now - self._sampled_at < 2 * period else TICK

    def sample(self, now: float, seconds: float) -> None:
        """Read entries for latency, and for gloo's numbers. Gloo's operations are first watched for `seconds`."""
        if not self._world or not self._world.is_current():
            return
        self._sampled_at = now
        for backend in self._sampled():
            is_short = self._ring_length(backend) <= MOST_SAMPLED
            if isinstance(backend, Gloo) and (is_short or backend.unread()):
                backend.sample(self._timings, now, seconds if self.record["backend"] == "gloo" else 0)
            elif isinstance(backend, Nccl) and is_short:
                backend.sample(self._timings, now)

    def _limit(self) -> str | None:
        """Why there are no sequence numbers. The answer outlives the world."""
        if self._world:
            is_silent = self._progress is not None and self._nccl and not self._groups_used
            is_off = is_silent and self._world.backend == "nccl"
            self.record["limit"] = self._why_not(self._world.backend) or (
                "the Flight Recorder is off" if is_off else None
            )
        return self.record.get("limit")

    def _notes(self) -> list[str]:
        notes = [self._settings.note] if self._settings.note else []
        if self._world:
            others = sorted(self._world.unrecorded - {self._world.backend})[:4]
            notes += [f"groups on the {backend} backend have no recorder" for backend in others]
        if any(self._ring_length(backend) > MOST_SAMPLED for backend in self._sampled()):
            notes.append(f"latency is not sampled, as reading over {MOST_SAMPLED} recorder entries would pause the job")
        return notes

    def describe(self, now: float) -> Json:
        """The record to publish."""
        has_begun = self._progress is not None
        if now - (self._progress or self._joined_at) < FROZEN_AFTER:
            return self._record(now)
        stack, transfers = self._host.describe(now)
        pending = []
        if self._world and self._world.is_current():
            # Before the first collective has ended, the job may not even have chosen its GPU.
            pending += self._nccl.pending(stack, now, may_read=has_begun) if self._nccl and self._nccl.groups else []
            pending += self._gloo.pending() if self._gloo else []
            pending += map(self._world.pending_transfer, transfers)
        return dict(
            self._record(now),
            stack=stack,
            work=dict(measure_work(), socket_bytes=self._traffic.total(own_sockets())) if has_begun else None,
            pending=pending[: 2 * MAX_GROUPS],
            unwatched=bool(self._nccl and self._nccl.is_unwatched),
        )

    def last_words(self, now: float) -> Json:
        """At exit. NCCL's entries are left alone: the GPU may be the very thing that failed."""
        self.tick(now)
        if self._world:
            self._read_last_gloo_numbers()
        return self._record(now)

    def _record(self, now: float) -> Json:
        limit = self._limit()
        shown = set(sorted(self._groups, key=lambda group: -group.used_at)[:MAX_GROUPS])
        return dict(
            self.record,
            written=now,
            limit=limit,
            notes=self._notes(),
            progress=self._progress,
            pauses=[length for length, ended in self._pauses if now - ended < 3600],
            communication_seconds=round(self._communicating, 2),
            groups=[group.describe() for group in self._groups if group in shown],
            groups_left_out=len(self._groups) - len(shown),
            timing_batch=self._timings.batch,
            timings=self._timings.recent(now),
        )
