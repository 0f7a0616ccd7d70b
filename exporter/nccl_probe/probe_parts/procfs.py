"""What /proc says about this process."""

from __future__ import annotations

import os

from .wire import Json


def read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode("ascii", "replace")


def stat_fields(pid: object) -> list[str]:
    """/proc/PID/stat from its third field on."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def moved_bytes(pid: str) -> int:
    return sum(map(int, read_text(f"/proc/{pid}/io").split()[1:4:2]))


def measure_work() -> Json:
    """CPU time and I/O of this process and its descendants, less the probe's own I/O."""
    ticks = io_bytes = 0
    pids = ["self"]
    for pid in pids:
        try:
            ticks += sum(map(int, stat_fields(pid)[11:15]))
            io_bytes += moved_bytes(pid) - (moved_bytes("thread-self") if pid == "self" else 0)
            if len(pids) < 256:
                for thread in os.listdir(f"/proc/{pid}/task"):
                    pids += read_text(f"/proc/{pid}/task/{thread}/children").split()
        except OSError:
            continue
    return {"cpu_seconds": ticks / os.sysconf("SC_CLK_TCK"), "io_bytes": max(io_bytes, 0)}
