"""Tells whether the GPU driver answers, without asking it.

Reading the old NCCL backend's entries queries a CUDA event for each unfinished one, with the GIL held. If the driver
blocks, every Python thread of the rank freezes. Each group's watchdog thread makes the same queries ten times a second,
and rests in a timed wait between its rounds. A watchdog that keeps coming back to that wait is getting answers.
"""

from __future__ import annotations

import os
from contextlib import suppress

from .pristine import sleep
from .procfs import FUTEX, read_text, timed_wait

_WATCHDOG = "pt_nccl_watchdg\n"
_LOOKS, _LOOK_EVERY = 25, 0.01


def _watchdogs(tasks: str) -> list[str]:
    found = []
    for thread in os.listdir(tasks):
        with suppress(OSError):
            if read_text(f"{tasks}/{thread}/comm") == _WATCHDOG:
                found.append(f"{tasks}/{thread}")
    return found


def _waits_begun(thread: str) -> str:
    return read_text(f"{thread}/status").partition("\nvoluntary_ctxt_switches:")[2].split()[0]


def count_watchdogs(tasks: str = "/proc/self/task") -> int:
    """A group's watchdog ends at a CUDA error, and the rank lives on if TORCH_NCCL_RETHROW_CUDA_ERRORS is 0."""
    return len(_watchdogs(tasks))


def driver_answers(tasks: str = "/proc/self/task") -> bool | None:
    """Watches each watchdog finish a round, which takes about 0.1 s. None where they cannot be seen."""
    try:
        unproven = {thread: _waits_begun(thread) for thread in _watchdogs(tasks)}
        if not unproven or not FUTEX:
            return None
        for _ in range(_LOOKS):
            sleep(_LOOK_EVERY)
            for thread, waits in list(unproven.items()):
                if _waits_begun(thread) != waits and timed_wait(read_text(f"{thread}/syscall")):
                    del unproven[thread]
            if not unproven:
                return True
    except (OSError, IndexError):
        return None
    return False
