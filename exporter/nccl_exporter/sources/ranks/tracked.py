"""One process that is known to be a rank: its identity, probe, logs and signs of life."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.events.base import Dropped, Emit
from nccl_exporter.events.files import ProcessLog
from nccl_exporter.events.ranks import Activity, Process, Proof, RankSeen, process_key
from nccl_exporter.identity import cgroups, environment
from nccl_exporter.parsers.log_paths import worker_of
from nccl_exporter.sources.procfs import Procfs, open_regular, started_at
from nccl_exporter.sources.ranks.output import Relayed, output_files
from nccl_exporter.sources.ranks.records import RecordReader
from nccl_exporter.sources.ranks.scan import Candidate
from nccl_exporter.sources.ranks.sockets import NodeSockets, RankTraffic

_MEMORY_FILE = re.compile(r"(/memfd:nccl-probe|/dev/shm/#\d+) \(deleted\)")
_JUST_WRITTEN = 1.2
_LOG_SEARCHES = 24  # two minutes' worth


class Replaced(Exception):
    """The process lives on, as another program."""


class TrackedProcess:
    def __init__(self, procfs: Procfs, candidate: Candidate, sockets: NodeSockets) -> None:
        """Raises PermissionError where the daemon may not look into the process. Each exec makes a new rank of it."""
        self._procfs = procfs
        self.pid = pid = candidate.pid
        self.start_ticks = candidate.stat.start_ticks
        self.parent = candidate.stat.parent
        self.reader: RecordReader | None = None
        self.exit_is_watched = False
        self._probe_tried = False
        self._probe: tuple[str, str] | None = None  # its thread, and its descriptor's link
        self.logs: tuple[ProcessLog, ...] = ()
        self._own_logs: tuple[ProcessLog, ...] = ()
        self._traffic = RankTraffic(procfs, sockets)
        self._log_searches = 0
        self.hosts_store = False
        self.started_with = env = environment.kept_variables(procfs.read(pid, "environ", limits.MIB))
        self.is_spawned = b"--multiprocessing-fork" in procfs.read(pid, "cmdline") and "LOCAL_RANK" not in env
        if self.is_spawned:
            # What `mp.spawn` starts inherits the node's rank, and sets its own where /proc does not show it.
            env = {name: value for name, value in env.items() if not name.endswith(("RANK", "PROCID"))}
        pod_uid, slurm_id = cgroups.owner(procfs.read(pid, "cgroup").decode(errors="replace"))
        self.process = Process(
            key=process_key(pid, self.start_ticks, candidate.execs),
            started=time.time() if candidate.execs else started_at(self.start_ticks),
            proof=Proof.LAUNCHED,
            pid=pid,
            parent=self.parent,
            env=env,
            pod_uid=pod_uid,
            slurm_id=slurm_id,
            ray=candidate.stat.comm.startswith("ray::"),
        )

    @property
    def is_rank(self) -> bool:
        if self.process.proof is Proof.LAUNCHED and "RANK" not in self.process.env:
            return False  # Any GPU program under srun or mpirun has those launchers' numbers.
        return self.reader is not None or environment.rank_and_world(self.process.env) is not None

    def number(self, env: Mapping[str, str]) -> None:
        launcher = self.parent if self.is_spawned else None
        self.process = replace(self.process, env={**self.process.env, **env}, launcher=launcher)

    def update(self, candidate: Candidate, use_probe: bool, emit: Emit) -> None:
        if use_probe and candidate.probe_descriptor is not None and not self._probe_tried:
            self._probe_tried = True
            self._open_probe(candidate.probe_descriptor, candidate.probe_thread or "", emit)
        proof = Proof.PROBE if self.reader else Proof.BACKEND_THREADS if candidate.backend else Proof.LAUNCHED
        self.hosts_store = candidate.hosts_store
        if use_probe and candidate.probe_thread and not self.process.has_probe:
            self.process = replace(self.process, has_probe=True)
        is_due = not self.logs and self._log_searches < _LOG_SEARCHES
        if (proof, candidate.backend) != (self.process.proof, self.process.backend) or is_due:
            self._log_searches += 1
            self._find_logs()
            logs = tuple(log.file_id for log in self.logs)
            self.process = replace(self.process, proof=proof, backend=candidate.backend, logs=logs)

    def _open_probe(self, number: int, thread: str, emit: Emit) -> None:
        link = f"{self._procfs.root}/{self.pid}/fd/{number}"
        try:
            # Only a file in memory: a read from any other could block on its mount.
            if not _MEMORY_FILE.fullmatch(os.readlink(link)):
                raise OSError("its descriptor is not the probe's memory file")
            inner_pid = (self._procfs.status(self.pid, b"NSpid") or [self.pid])[-1]
            self.reader = RecordReader(open_regular(link), f"pid {self.pid}", (inner_pid, self.start_ticks))
            self._probe = thread, link
        except (PermissionError, FileNotFoundError):
            self._probe_tried = False
            raise
        except OSError as error:
            emit(Dropped("probe", "not_a_record_file", detail=f"pid {self.pid}: {error}"))

    def _find_logs(self) -> None:
        own = {log.file_id: log for log in output_files(self._procfs, self.pid)}
        parents = {log.file_id: log for log in Relayed(self._procfs, self.pid).files()}
        self._own_logs = tuple(log for file_id, log in own.items() if file_id not in parents and worker_of(log.path))
        # The launcher's descriptors outlive the rank's.
        self.logs = tuple({**own, **parents}.values())

    def look(self, closely: bool, thread: int | None, emit: Emit) -> RankSeen:
        """Raises ProcessLookupError or FileNotFoundError once the process has ended, and Replaced after an exec."""
        record = self.reader.read(emit) if self.reader else None
        # A probe that has just written shows that its process is not stopped.
        is_writing = record is not None and time.monotonic() - record.written < _JUST_WRITTEN
        run_state = "S" if is_writing and self.exit_is_watched and not closely else self._run_state()
        if not is_writing and self._has_execed():
            raise Replaced
        if not closely:
            self._traffic.forget()
        return RankSeen(
            process=self.process,
            record=record,
            run_state=run_state,
            activity=self._activity(run_state, thread) if closely else None,
            at=time.monotonic(),
        )

    def can_go_unseen(self, moved_since: float) -> bool:
        """Whether its exit would be heard of, and its probe has nothing to tell but progress since that time."""
        record = self.reader.record if self.reader else None
        if record is None or not self.exit_is_watched or record.timings:
            return False
        return (record.progress or 0) > moved_since

    def _has_execed(self) -> bool:
        """An exec takes the probe's thread and file, as a job that closes its files does not. So does an exit."""
        if self._probe is None or self.reader is None:
            return False
        thread, link = self._probe
        if self._procfs.thread_name(self.pid, thread):
            return False
        with suppress(OSError):
            if _MEMORY_FILE.fullmatch(os.readlink(link)) and os.path.samestat(
                os.stat(link), os.fstat(self.reader.descriptor)
            ):
                return False
        return bool(self._procfs.read(self.pid, "cmdline"))  # It is empty once an exit is under way.

    def _run_state(self) -> str:
        now = self._procfs.stat(self.pid)
        if now.start_ticks != self.start_ticks or now.state in "ZX":
            raise ProcessLookupError(self.pid)
        return now.state

    def _activity(self, run_state: str, thread: int | None) -> Activity | None:
        procfs = self._procfs
        try:
            family, task = procfs.family(self.pid), procfs.task_of(self.pid, thread)
            moved = self._traffic.total(family, has_probe=self.reader is not None)
            return Activity(
                work=replace(procfs.work(family), socket_bytes=moved),
                thread=thread,
                main_switches=sum(procfs.status(self.pid, b"voluntary_ctxt_switches", task)),
                main_call=procfs.call(self.pid, task),
                main_io_calls=procfs.io_calls(self.pid, task),
                log_bytes=sum(self._written(log) for log in self._own_logs),
                launcher_stopped=run_state == "T" and self._procfs.stat(self.parent).state == "T",
            )
        except OSError:
            return None

    def _written(self, log: ProcessLog) -> int:
        """By the descriptor's offset, since a `stat` of the file would block on a hung mount."""
        return int(self._procfs.read(self.pid, f"fdinfo/{log.open_path.rpartition('/')[2]}").split()[1])

    def exit_code(self) -> int | None:
        """Known only until the parent reaps the process."""
        with suppress(OSError, ValueError):
            last = self._procfs.stat(self.pid)
            if last.start_ticks == self.start_ticks and last.wait_status is not None:
                return os.waitstatus_to_exitcode(last.wait_status)
        return None

    def close(self) -> None:
        if self.reader:
            self.reader.close()
