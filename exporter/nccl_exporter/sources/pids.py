"""Carries pids between the watched procfs and the daemon's own PID namespace.

`--path.procfs` may show another namespace, whose numbers mean other processes to py-spy, NVML and system calls.
A process is the same in every procfs by its start time, its innermost namespace and its pid there.
"""

import os
from collections.abc import Collection
from contextlib import suppress

from nccl_exporter.sources.procfs import Procfs

_Identity = tuple[int, str, int]


class OutOfSight(Exception):
    """The process lives, but the daemon has no pid for it."""


class Pids:
    def __init__(self, watched: Procfs, own: Procfs | None = None) -> None:
        self._watched, self._own = watched, own or Procfs()

    def own(self, pid: int) -> int:
        """The daemon's number for a watched process. Raises OutOfSight, or OSError if it cannot be read."""
        if not self._own.is_own:
            raise OutOfSight("/proc is of another PID namespace than the daemon")
        if self._watched.is_own:
            return pid
        wanted = _identity(self._watched, pid)
        if found := _find({wanted}, self._own):
            return found[wanted]
        self._watched.stat(pid)  # It may just have ended.
        raise OutOfSight(f"{self._watched.root} shows ranks outside the daemon's PID namespace")

    def from_driver(self, pids: Collection[int]) -> dict[int, int]:
        """The watched pids of NVML's processes, where there is no doubt.

        A driver numbers them in its caller's namespace or, if it knows of none, in the host's.
        """
        if self._watched.is_own:
            return {pid: pid for pid in pids}
        own = _identities(self._own, pids) if self._own.is_own else {}
        found = _find(set(own.values()), self._watched) if own else {}
        on_host = _identities(self._watched, pids) if self._watched.is_host else {}
        watched = {pid: pid for pid in on_host.keys() - own.keys()}
        for pid, identity in own.items():
            if identity in found and on_host.get(pid, identity) == identity:
                watched[pid] = found[identity]
        return watched


def _identity(procfs: Procfs, pid: int) -> _Identity:
    inner_pid = (procfs.status(pid, b"NSpid") or [pid])[-1]
    return procfs.stat(pid).start_ticks, os.readlink(f"{procfs.root}/{pid}/ns/pid"), inner_pid


def _identities(procfs: Procfs, pids: Collection[int]) -> dict[int, _Identity]:
    found = {}
    for pid in pids:
        with suppress(OSError):
            if not procfs.stat(pid).kernel_thread:
                found[pid] = _identity(procfs, pid)
    return found


def _find(wanted: set[_Identity], procfs: Procfs) -> dict[_Identity, int]:
    starts, found = {start for start, _, _ in wanted}, {}
    for pid in map(int, filter(str.isdigit, os.listdir(procfs.root))):
        with suppress(OSError):
            if procfs.stat(pid).start_ticks in starts and (identity := _identity(procfs, pid)) in wanted:
                found[identity] = pid
    return found
