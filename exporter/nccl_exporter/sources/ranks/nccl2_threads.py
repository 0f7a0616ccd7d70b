"""Recognises the watchdog thread of PyTorch's nccl2 backend, which has no name.

It rests in a timed wait that PyTorch's CUDA library called, so the top of its stack holds an address in that library.
"""

import os
import re
import threading
from array import array
from collections.abc import Iterable
from contextlib import suppress

from nccl_exporter.sources.procfs import Procfs
from nccl_probe.probe_parts.procfs import timed_wait

_LIBRARY = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) r-xp .*/libtorch_cuda\.so")
_STACK_BYTES = 512  # With glibc 2.36 the address lies 264 bytes in.
_PATIENCE = 0.5
_MOST_BLOCKED_READS = 8


class Nccl2Threads:
    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._readers: list[threading.Thread] = []

    def has_watchdog(self, pid: int, threads: Iterable[str]) -> bool:
        """False also where the daemon may not look."""
        try:
            if "python" not in os.path.basename(os.readlink(f"{self._procfs.root}/{pid}/exe")):
                return False
        except OSError:
            return False
        stack_pointers = []
        for thread in threads:
            with suppress(OSError):
                if wait := timed_wait(self._procfs.read(pid, f"task/{thread}/syscall").decode()):
                    stack_pointers.append(wait.stack_pointer)
        return bool(stack_pointers) and self._ask_in_a_thread(pid, stack_pointers)

    def _ask_in_a_thread(self, pid: int, stack_pointers: list[int]) -> bool:
        """A process can put a stack on a mount that hangs, and a read of it would hang too."""
        self._readers = [reader for reader in self._readers if reader.is_alive()]
        if len(self._readers) >= _MOST_BLOCKED_READS:
            return False
        found = threading.Event()

        def read() -> None:
            with suppress(OSError, OverflowError):
                if self._was_called_by_torch(pid, stack_pointers):
                    found.set()

        self._readers.append(reader := threading.Thread(target=read, daemon=True))
        reader.start()
        reader.join(_PATIENCE)
        return found.is_set()

    def _was_called_by_torch(self, pid: int, stack_pointers: list[int]) -> bool:
        folder = f"{self._procfs.root}/{pid}"
        with open(f"{folder}/maps", "rb") as maps:
            mapping = next(filter(None, map(_LIBRARY.match, maps)), None)
        if mapping is None:
            return False
        code = range(int(mapping[1], 16), int(mapping[2], 16))
        with open(f"{folder}/mem", "rb", buffering=0) as memory:
            for pointer in stack_pointers:
                top = os.pread(memory.fileno(), _STACK_BYTES, pointer).ljust(_STACK_BYTES, b"\0")
                if any(word in code for word in array("Q", top)):
                    return True
        return False
