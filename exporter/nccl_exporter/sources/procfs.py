"""Reads /proc. Any call may raise OSError, since a process can end at any moment."""

import os
import stat
import time
from contextlib import suppress
from typing import NamedTuple

from nccl_exporter import limits
from nccl_exporter.events.probe import Work
from nccl_exporter.events.ranks import Call
from nccl_probe.probe_parts.procfs import STORE_THREAD, moved_bytes

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_KERNEL_THREAD = 0x00200000
_MAX_DESCENDANTS = 256
_MAX_DESCRIPTORS = 4096

_CALL_NUMBERS: dict[str, dict[Call, tuple[int, ...]]] = {
    "x86_64": {
        "sleep": (35, 230),
        "futex": (202,),
        "socket": (7, 23, 42, 45, 47, 232, 270, 271, 281),
        "input": (43, 61, 247, 288),
        "file": (0, 1, 3, 17, 18, 19, 20, 26, 40, 44, 46, 74, 75, 277, 295, 296, 306, 326),
    },
    "aarch64": {
        "sleep": (101, 115),
        "futex": (98,),
        "socket": (22, 72, 73, 203, 207, 212),
        "input": (95, 202, 242, 260),
        "file": (57, 63, 64, 65, 66, 67, 68, 69, 70, 71, 82, 83, 84, 206, 211, 227, 267, 285),
    },
}
_READ_CALL = {"x86_64": 0, "aarch64": 63}
_RESTARTED_CALL = {"x86_64": 219, "aarch64": 128}


class Stat(NamedTuple):
    comm: str
    state: str
    parent: int
    kernel_thread: bool
    cpu_ticks: int
    start_ticks: int
    wait_status: int | None  # of a zombie


def started_at(start_ticks: int) -> float:
    return round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + start_ticks / _TICKS_PER_SECOND, 2)


def open_regular(path: str, *, dir_fd: int | None = None, follow: bool = True) -> int:
    """Open for reading only what proves to be a regular file: opening a device can have effects of its own."""
    handle = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW), dir_fd=dir_fd)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(f"{path} is not a regular file")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


class Procfs:
    def __init__(self, root: str = "/proc") -> None:
        self.root = root

    @property
    def is_own(self) -> bool:
        """Whether it numbers processes as the daemon's PID namespace does. Its path does not tell."""
        try:
            pid = int(os.readlink(f"{self.root}/self"))
            return (self.status(pid, b"NSpid") or [pid]) == [os.getpid()]
        except OSError:
            return False

    @property
    def is_host(self) -> bool:
        try:
            return self.stat(2).kernel_thread
        except OSError:
            return False

    def read(self, pid: int, name: str, limit: int = 8192) -> bytes:
        descriptor = os.open(f"{self.root}/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, limit)
        finally:
            os.close(descriptor)

    def stat(self, pid: int) -> Stat:
        head, _, tail = self.read(pid, "stat").rpartition(b")")
        fields = tail.split()
        if len(fields) < 20:
            raise ProcessLookupError(pid)
        return Stat(
            comm=head.partition(b"(")[2].decode(errors="replace"),
            state=fields[0].decode(),
            parent=int(fields[1]),
            kernel_thread=bool(int(fields[6]) & _KERNEL_THREAD),
            cpu_ticks=sum(map(int, fields[11:15])),
            start_ticks=int(fields[19]),
            wait_status=int(fields[49]) if fields[0] == b"Z" and len(fields) > 49 else None,
        )

    def status(self, pid: int, field: bytes, task: str = "") -> list[int]:
        """`task` is a thread's folder, as `task_of` gives it."""
        _, _, rest = self.read(pid, task + "status", 64 * limits.KIB).partition(b"\n" + field + b":")
        return [int(word) for word in rest.partition(b"\n")[0].split() if word.isdigit()]

    def threads(self, pid: int) -> list[str]:
        return os.listdir(f"{self.root}/{pid}/task")

    def thread_name(self, pid: int, thread: str) -> str:
        try:
            return self.read(pid, f"task/{thread}/comm").decode(errors="replace").rstrip("\n")
        except OSError:
            return ""

    def task_of(self, pid: int, thread: int | None) -> str:
        """The folder of a thread that is known by its number in any PID namespace."""
        for task in (f"task/{name}/" for name in self.threads(pid)) if thread else ():
            with suppress(OSError):
                if thread in self.status(pid, b"NSpid", task):
                    return task
        return f"task/{pid}/"

    def children(self, pid: int) -> list[int]:
        found: list[int] = []
        with suppress(OSError):
            for thread in self.threads(pid):
                with suppress(OSError):
                    found += map(int, self.read(pid, f"task/{thread}/children").split())
        return found

    def family(self, pid: int) -> list[int]:
        """The process and its descendants."""
        pids = [pid]
        for member in pids:
            pids += self.children(member)[: _MAX_DESCENDANTS - len(pids)]
        return pids

    def descriptors(self, pid: int) -> dict[int, str]:
        """What each open descriptor links to."""
        links = {}
        for name in os.listdir(f"{self.root}/{pid}/fd")[-_MAX_DESCRIPTORS:]:
            with suppress(OSError):
                links[int(name)] = os.readlink(f"{self.root}/{pid}/fd/{name}")
        return links

    def work(self, family: list[int]) -> Work:
        """A parent's totals include the children that it has reaped, so the sum does not fall when one ends."""
        ticks = io_bytes = 0
        for member in family:
            with suppress(OSError):
                ticks += self.stat(member).cpu_ticks
                io_bytes += moved_bytes(self.read(member, "io").decode())
        pid = family[0]
        for thread in self.threads(pid):
            if self.thread_name(pid, thread).startswith(STORE_THREAD):
                ticks -= sum(map(int, self.read(pid, f"task/{thread}/stat").rpartition(b")")[2].split()[11:13]))
                io_bytes -= moved_bytes(self.read(pid, f"task/{thread}/io").decode())
        return Work(cpu_seconds=ticks / _TICKS_PER_SECOND, io_bytes=io_bytes)

    def io_calls(self, pid: int, task: str) -> int:
        try:
            return sum(map(int, self.read(pid, task + "io").split()[5:8:2]))
        except OSError:
            return 0

    def call(self, pid: int, task: str = "") -> Call:
        try:
            number, *arguments = self.read(pid, task + "syscall").split()
        except (OSError, ValueError):
            return "unknown"
        machine = os.uname().machine
        if number == b"running":
            return "running"
        if machine not in _CALL_NUMBERS or int(number) in (-1, _RESTARTED_CALL[machine]):
            return "unknown"
        if int(number) == _READ_CALL[machine]:
            with suppress(OSError, IndexError):
                if os.readlink(f"{self.root}/{pid}/fd/{int(arguments[0], 16)}").startswith(("pipe:", "socket:")):
                    return "input"
        return next((call for call, numbers in _CALL_NUMBERS[machine].items() if int(number) in numbers), "other")

    def source_line(self, pid: int, path: str, line: int) -> str:
        """One line of a file in the process's own root. No link is followed, so the path cannot leave that root."""
        *folders, name = [part for part in path.split("/") if part not in ("", ".")] or [""]
        if ".." in folders:
            raise OSError(f"{path} climbs out of its folder")
        folder = os.open(f"{self.root}/{pid}/{'root' if path.startswith('/') else 'cwd'}", os.O_PATH)
        try:
            for part in folders:
                inner = os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(folder)
                folder = inner
            with open(open_regular(name, dir_fd=folder, follow=False), "rb") as file:
                lines = file.read(limits.MIB).split(b"\n")
        finally:
            os.close(folder)
        return lines[line - 1].decode(errors="replace") if 0 < line <= len(lines) else ""
