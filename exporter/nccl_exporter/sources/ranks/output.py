"""Finds the files in which a process's output ends, also through pipes and launchers."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from nccl_exporter.events.files import ProcessLog
from nccl_exporter.identity import cgroups
from nccl_exporter.sources.procfs import Procfs

# These read their ranks through terminals or sockets, and print what they read.
_RELAYS = ("mpirun", "mpirun.openmpi", "mpiexec", "mpiexec.hydra", "orterun", "prterun", "prte")
_LAUNCHERS = ("pt_elastic", *_RELAYS)
_MOST_ANCESTORS, _MOST_RELATIVES, _MOST_WRITERS = 8, 512, 8


def output_files(procfs: Procfs, pid: int, descriptors: Iterable[int] = (1, 2)) -> Iterator[ProcessLog]:
    """The regular files behind a process's standard output and error."""
    for descriptor in descriptors:
        link = f"{procfs.root}/{pid}/fd/{descriptor}"
        with suppress(OSError):
            # The link's own mode tells how the file was opened. What a job cannot write is not its log.
            if os.lstat(link).st_mode & stat.S_IWUSR and stat.S_ISREG((found := os.stat(link)).st_mode):
                yield ProcessLog((found.st_dev, found.st_ino), _mounts(procfs, pid) + os.readlink(link), link)


def _mounts(procfs: Procfs, pid: int) -> str:
    """A container chooses its own paths, so they must not pass for this node's or for another container's."""
    namespace = os.readlink(f"{procfs.root}/{pid}/ns/mnt")
    return "" if namespace == os.readlink("/proc/self/ns/mnt") else namespace


class Relayed:
    """Only relatives with the rank's own user, mounts and job are looked into: never the runtime that started it."""

    def __init__(self, procfs: Procfs, pid: int) -> None:
        self._procfs, self._pid = procfs, pid
        self._owner = self._owner_of(pid)
        self._ancestors: list[int] = []
        with suppress(OSError):
            while len(self._ancestors) < _MOST_ANCESTORS and self._is_kin(pid := procfs.stat(pid).parent):
                self._ancestors.append(pid)

    def files(self) -> Iterator[ProcessLog]:
        """Those that the rank does not write itself."""
        launchers = [pid for pid in self._ancestors[:1] if self._name(pid) in _LAUNCHERS]
        writers = [self._pid, *launchers, *(pid for pid in self._ancestors[1:] if self._name(pid) in _RELAYS)]
        for index, writer in enumerate(writers):
            with suppress(OSError):
                if index:
                    is_tee = self._name(writer) == "tee"
                    yield from output_files(
                        self._procfs, writer, self._procfs.descriptors(writer) if is_tee else (1, 2)
                    )
                writers += [pid for pid in self._readers(writer) if pid not in writers][: _MOST_WRITERS - len(writers)]

    def _readers(self, writer: int) -> Iterator[int]:
        """A shell makes a pipe some program's standard input."""
        pipes = {self._link(writer, 1), self._link(writer, 2)}
        if any(link.startswith("pipe:") for link in pipes):
            parents = (writer, *self._ancestors)
            relatives = [child for parent in parents for child in self._procfs.children(parent)]
            # In `> >(tee log)` the reader may be the child of a subshell.
            relatives += [
                child
                for parent in relatives[:_MOST_RELATIVES]
                if self._is_shell(parent)
                for child in self._procfs.children(parent)
            ]
            for pid in relatives[:_MOST_RELATIVES]:
                if self._is_kin(pid) and (link := self._link(pid, 0)).startswith("pipe:") and link in pipes:
                    yield pid

    def _link(self, pid: int, descriptor: int) -> str:
        try:
            return os.readlink(f"{self._procfs.root}/{pid}/fd/{descriptor}")
        except OSError:
            return ""

    def _name(self, pid: int) -> str:
        return self._procfs.thread_name(pid, str(pid))

    def _is_shell(self, pid: int) -> bool:
        return self._name(pid).endswith(("sh", "slurm_script"))

    def _is_kin(self, pid: int) -> bool:
        return self._owner is not None and self._owner_of(pid) == self._owner

    def _owner_of(self, pid: int) -> object:
        try:
            job = cgroups.owner(self._procfs.read(pid, "cgroup").decode(errors="replace"))
            return self._procfs.status(pid, b"Uid"), job, _mounts(self._procfs, pid)
        except OSError:
            return None
