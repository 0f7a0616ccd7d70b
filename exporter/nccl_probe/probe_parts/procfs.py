"""What /proc says about this process."""

from __future__ import annotations

import os
from typing import NamedTuple

from .wire import Json

# The rank that hosts the store answers every other rank's polling, whatever becomes of its own work.
STORE_THREAD = "pt_tcpstore"
LOADER_WORKER = "pt_data_worker"
FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_FUTEX_CLOCK_REALTIME = 0x100


class TimedWait(NamedTuple):
    variable: int  # the address of what it waits on
    deadline_address: int
    uses_wall_clock: bool
    stack_pointer: int


def timed_wait(syscall: str) -> TimedWait | None:
    """From /proc/PID/task/TID/syscall. A wait for a lock is a futex call too, but has no timeout."""
    words = syscall.split()
    if len(words) < 8 or words[0] != FUTEX or words[4] == "0x0":
        return None
    variable, operation, _, deadline, _, _, stack_pointer = (int(word, 16) for word in words[1:8])
    return TimedWait(variable, deadline, bool(operation & _FUTEX_CLOCK_REALTIME), stack_pointer)


def read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode("ascii", "replace")


def stat_fields(pid: object) -> list[str]:
    """/proc/PID/stat from its third field on."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def moved_bytes(io: str) -> int:
    """From /proc/PID/io. Its first counters move when a call returns, and `write_bytes` also within a long one."""
    numbers = io.split()[1::2]
    return sum(int(number) for number in (*numbers[:2], *numbers[5:6]))


def measure_work() -> Json:
    """CPU time and I/O of this process and its descendants, less the store's and the probe's own."""
    ticks = io_bytes = 0
    pids = ["self"]
    for pid in pids:
        try:
            ticks += sum(map(int, stat_fields(pid)[11:15]))
            io_bytes += moved_bytes(read_text(f"/proc/{pid}/io"))
            io_bytes -= moved_bytes(read_text("/proc/thread-self/io")) if pid == "self" else 0
            if len(pids) < 256:
                for thread in os.listdir(f"/proc/{pid}/task"):
                    task = f"{pid}/task/{thread}"
                    pids += read_text(f"/proc/{task}/children").split()
                    if pid == "self" and read_text(f"/proc/{task}/comm").startswith(STORE_THREAD):
                        ticks -= sum(map(int, stat_fields(task)[11:13]))
                        io_bytes -= moved_bytes(read_text(f"/proc/{task}/io"))
        except OSError:
            continue
    return {"cpu_seconds": max(ticks, 0) / os.sysconf("SC_CLK_TCK"), "io_bytes": max(io_bytes, 0)}
