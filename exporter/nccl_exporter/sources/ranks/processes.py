"""Follows the ranks that /proc shows, with or without a probe."""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.events.base import CollectorHealth, Dropped, Emit, Instant
from nccl_exporter.events.files import ProcessLog
from nccl_exporter.events.ranks import RankGone, UnnumberedSeen, process_key
from nccl_exporter.identity import cgroups
from nccl_exporter.sources.base import TICK, Focus, Source, next_tick, poll
from nccl_exporter.sources.procfs import Procfs
from nccl_exporter.sources.ranks.exits import Exits
from nccl_exporter.sources.ranks.families import number_families
from nccl_exporter.sources.ranks.output import output_files
from nccl_exporter.sources.ranks.scan import Candidate, Scanner
from nccl_exporter.sources.ranks.sockets import NodeSockets
from nccl_exporter.sources.ranks.tracked import Replaced, TrackedProcess

SCAN_EVERY = 5.0
_JUDGED_WITHIN = 0.05  # of a tick
_DENIED = "may not look into training processes: run as root with SYS_PTRACE and DAC_READ_SEARCH, or as the job's user"


class ProcessSource(Source):
    name = "processes"

    def __init__(
        self,
        procfs: str,
        *,
        use_probe: bool = True,
        own_user_only: bool = False,
        follow_logs: Callable[[Collection[ProcessLog]], None] | None = None,
    ) -> None:
        self._procfs = Procfs(procfs)
        self._scanner = Scanner(self._procfs, os.geteuid() if own_user_only else None)
        self._sockets = NodeSockets()
        self._use_probe = use_probe
        self._follow_logs = follow_logs
        self._tracked: dict[str, TrackedProcess] = {}
        self._logs: set[ProcessLog] = set()
        self._batch_logs: dict[str, tuple[ProcessLog, ...]] = {}
        self._unnumbered: set[str] = set()
        self._denied = False
        self._next_scan = 0.0
        self._exits = Exits()
        # Set by the daemon.
        self.calm_for = 0.0
        self.gpu_pids: Collection[int] = ()
        self.quiet_ranks: Mapping[str, int | None] = {}

    def run(self, emit: Emit, stop: threading.Event) -> None:
        poll(self._pass, emit, stop)

    def steer(self, focus: Focus) -> None:
        self.quiet_ranks, self.gpu_pids, self.calm_for = focus.quiet_ranks, focus.gpu_pids, focus.calm_for

    def _pass(self, emit: Emit) -> float:
        if time.monotonic() >= self._next_scan:
            self._next_scan = time.monotonic() + SCAN_EVERY - TICK / 2
            self.discover(emit)
        self.look(emit)
        self._wait_for_exits(self.next_look(time.monotonic()), emit)
        return 0

    def next_look(self, now: float) -> float:
        """One look is left out if every rank has moved so lately that none can count as quiet by then."""
        tick = next_tick(now)
        if not self._tracked:
            return max(tick, next_tick(self._next_scan))
        moved_since = tick + _JUDGED_WITHIN - self.calm_for
        if tick < self._next_scan and all(each.can_go_unseen(moved_since) for each in self._tracked.values()):
            return tick + TICK
        return tick

    def discover(self, emit: Emit) -> None:
        self._denied = False
        for candidate in self._scanner.scan(self.gpu_pids):
            try:
                self._track(candidate, emit)
            except PermissionError:
                self._denied = True
            except OSError:
                continue
        for tracked, env in number_families(self._procfs, self._tracked.values()):
            tracked.number(env)
        self._report_unnumbered(emit)
        if (pods := self._scanner.pods()).in_sight:
            emit(pods)
        self._find_batch_logs()
        logs = {log for tracked in self._tracked.values() if tracked.is_rank for log in tracked.logs}
        logs.update(*self._batch_logs.values())
        if self._follow_logs and logs != self._logs:
            self._logs = logs
            self._follow_logs(logs)
        emit(CollectorHealth(self.name, not self._denied, _DENIED if self._denied else ""))

    def _track(self, candidate: Candidate, emit: Emit) -> None:
        key = process_key(candidate.pid, candidate.stat.start_ticks, candidate.execs)
        tracked = self._tracked.get(key)
        if tracked is None:
            if len(self._tracked) >= limits.PROCESSES:
                emit(Dropped(self.name, "too_many_processes", detail=f"over {limits.PROCESSES} ranks on this node"))
                return
            self.calm_for = 0  # It may have a threshold of its own.
            self._tracked[key] = tracked = TrackedProcess(self._procfs, candidate, self._sockets)
            # Another namespace's pid would open another process. There, and on old kernels, a look finds the exit.
            tracked.exit_is_watched = self._procfs.is_own and self._exits.watch(key, candidate.pid)
        tracked.update(candidate, self._use_probe, emit)

    def _report_unnumbered(self, emit: Emit) -> None:
        found = {
            key: replace(each.process, launcher=each.parent)
            for key, each in self._tracked.items()
            if each.process.backend and not (each.is_rank or each.process.has_probe)
        }
        for key in found.keys() - self._unnumbered:
            detail = f"pid {found[key].pid} is a rank, but its environment does not say which; the probe would"
            emit(Dropped(self.name, "rank_unknown", detail=detail))
        if found or self._unnumbered:
            emit(UnnumberedSeen(tuple(found.values())))
        self._unnumbered = set(found)

    def _find_batch_logs(self) -> None:
        """Under srun a rank writes to a pipe. The log is the batch script's output."""
        jobs = {tracked.process.slurm_id for tracked in self._tracked.values() if tracked.is_rank} - {None}
        self._batch_logs = {job: logs for job, logs in self._batch_logs.items() if job in jobs}
        for pid in self._scanner.batch_scripts() if jobs - self._batch_logs.keys() else ():
            with suppress(OSError):
                _, job = cgroups.owner(self._procfs.read(pid, "cgroup").decode(errors="replace"))
                if job is not None and job in jobs:
                    self._batch_logs[job] = tuple(output_files(self._procfs, pid))

    def look(self, emit: Emit) -> None:
        for key, tracked in list(self._tracked.items()):
            try:
                seen = tracked.look(key in self.quiet_ranks, self.quiet_ranks.get(key), emit)
            except (ProcessLookupError, FileNotFoundError, Replaced) as end:
                self._ended(key, Instant(time.monotonic(), time.time()), emit)
                if isinstance(end, Replaced):
                    self._scanner.note_exec(tracked.pid)
                continue
            if batch := self._batch_logs.get(seen.process.slurm_id or ""):
                logs = (*seen.process.logs, *(log.file_id for log in batch))
                seen = replace(seen, process=replace(seen.process, logs=logs))
            if tracked.is_rank:
                emit(seen)

    def _wait_for_exits(self, until: float, emit: Emit) -> None:
        while (left := until - time.monotonic()) > 0:
            ended = self._exits.wait(left)
            at = Instant(time.monotonic(), time.time())
            for key in ended:
                self._ended(key, at, emit)

    def _ended(self, key: str, at: Instant, emit: Emit) -> None:
        tracked = self._tracked.pop(key)
        if (exit_code := tracked.exit_code()) is None:
            exit_code = self._exits.reaped_code(key)
        self._exits.forget(key)
        emit(
            RankGone(key=key, at=at, exit_code=exit_code, record=tracked.reader.read(emit) if tracked.reader else None)
        )
        tracked.close()
