"""Finds the processes that may be ranks, mostly from what anyone may read: process and thread names."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field

from nccl_exporter.events.ranks import Proof
from nccl_exporter.events.schedulers import PodsScanned
from nccl_exporter.identity import cgroups
from nccl_exporter.sources.procfs import Procfs, Stat
from nccl_exporter.sources.ranks.nccl2_threads import Nccl2Threads
from nccl_probe.probe_parts.procfs import LOADER_WORKER, STORE_THREAD

LAUNCHER = "pt_elastic"
_BATCH_SCRIPT = "slurm_script"
_NOT_RANKS = (LAUNCHER, LOADER_WORKER)
_PROBE_THREAD = "nccl_probe"
_BACKEND_THREADS = {
    "pt_nccl_watchdg": "nccl",
    "pt_nccl_heartbt": "nccl",
    "pt_gloo_runloop": "gloo",
    "gloo_tcp_loop": "gloo",
}


@dataclass(slots=True)
class Candidate:
    pid: int
    inode: int  # of its folder in /proc, which changes when the pid is reused
    stat: Stat
    links: int = 0
    fresh_scans: int = 2
    named_threads: set[str] = field(default_factory=set)
    new_threads: set[str] = field(default_factory=set)
    backend: str = ""
    hosts_store: bool = False
    probe_thread: str | None = None
    probe_descriptor: int | None = None
    proof: Proof | None = None
    execs: int = 0
    pod_uid: str | None = None


class Scanner:
    """A process whose thread count has not changed costs one `stat` per scan; a kernel thread costs none."""

    def __init__(self, procfs: Procfs, only_user: int | None = None) -> None:
        self._procfs, self._only_user = procfs, only_user
        self._known: dict[str, Candidate] = {}
        self._nccl2_threads = Nccl2Threads(procfs)

    def scan(self, gpu_pids: Collection[int]) -> list[Candidate]:
        known, self._known = self._known, {}
        with os.scandir(self._procfs.root) as entries:
            for entry in entries:
                if entry.name.isdigit():
                    try:
                        if self._only_user is None or entry.stat().st_uid == self._only_user:
                            self._known[entry.name] = self._examine(entry, known.get(entry.name))
                    except OSError:
                        continue
        for process in self._known.values():
            if not process.stat.kernel_thread:
                process.proof = self._proof(process, gpu_pids)
        return [process for process in self._known.values() if process.proof]

    def note_exec(self, pid: int) -> None:
        """Nothing that was known of its threads holds any longer."""
        if old := self._known.get(str(pid)):
            self._known[str(pid)] = Candidate(pid, old.inode, old.stat, execs=old.execs + 1)

    def pods(self) -> PodsScanned:
        pods = [(each.pod_uid, each) for each in self._known.values() if each.pod_uid]
        return PodsScanned(
            frozenset(uid for uid, _ in pods),
            frozenset(uid for uid, process in pods if process.proof or process.stat.comm == LAUNCHER),
        )

    def batch_scripts(self) -> list[int]:
        return [process.pid for process in self._known.values() if process.stat.comm == _BATCH_SCRIPT]

    def _examine(self, entry: os.DirEntry[str], process: Candidate | None) -> Candidate:
        if process is None or process.inode != entry.inode():
            process = Candidate(int(entry.name), entry.inode(), self._procfs.stat(int(entry.name)))
        if process.stat.kernel_thread:
            return process
        links = os.stat(f"{entry.path}/task").st_nlink
        if links != process.links:
            process.links, process.fresh_scans = links, 2
        # Twice, because a thread gets its name just after it starts.
        if process.fresh_scans:
            process.fresh_scans -= 1
            process.stat = self._procfs.stat(process.pid)
            self._read_thread_names(process)
            process.pod_uid, _ = cgroups.owner(self._procfs.read(process.pid, "cgroup").decode(errors="replace"))
        if process.probe_thread and process.probe_descriptor is None:
            _, _, descriptor = self._procfs.thread_name(process.pid, process.probe_thread).partition(":")
            process.probe_descriptor = int(descriptor) if descriptor.isascii() and descriptor.isdigit() else None
        return process

    def _read_thread_names(self, process: Candidate) -> None:
        threads = set(self._procfs.threads(process.pid))
        unread = threads - process.named_threads
        for thread in unread:
            name = self._procfs.thread_name(process.pid, thread)
            if name in _BACKEND_THREADS and process.backend != "nccl":
                process.backend = _BACKEND_THREADS[name]
            elif name.startswith(STORE_THREAD):
                process.hosts_store = True
            elif name.startswith(_PROBE_THREAD) and process.probe_descriptor is None:
                process.probe_thread = thread
        may_be_rank = process.backend != "nccl" and process.stat.comm not in _NOT_RANKS
        if may_be_rank and self._nccl2_threads.has_watchdog(process.pid, unread - {str(process.pid)}):
            process.backend = "nccl"
        process.named_threads = threads & (process.named_threads | process.new_threads)
        process.new_threads = threads - process.named_threads

    def _proof(self, process: Candidate, gpu_pids: Collection[int]) -> Proof | None:
        if process.probe_descriptor is not None:
            return Proof.PROBE
        if process.stat.comm in _NOT_RANKS or process.stat.state == "Z":
            return None
        if process.backend:
            return Proof.BACKEND_THREADS
        parent = self._known.get(str(process.stat.parent))
        if parent and parent.stat.comm == LAUNCHER:
            return Proof.LAUNCHED
        # A rank's own child may use the GPU too.
        return Proof.LAUNCHED if process.pid in gpu_pids and not (parent and parent.backend) else None
