"""Keeps the record in a memory file, and in NCCL_EXPORTER_PROBE_DIR for a daemon that cannot see processes."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from posix import close  # gevent's `os.close` would start an event loop in a forked child.

from .naming import THREAD_NAME, name_thread
from .wire import Json, encode


class Publisher:
    def __init__(self) -> None:
        self.files: dict[int, int] = {}  # descriptor to inode
        self.path: str | None = None
        self._opened = False

    def open(self) -> None:
        if self._opened:
            return
        self._opened = True
        with suppress(OSError):
            # The daemon finds the rank and the descriptor by this thread's name, which anyone may read.
            name_thread(f"{THREAD_NAME}:{self._keep(self._memory_file())}")
        folder = os.environ.get("NCCL_EXPORTER_PROBE_DIR")
        if folder:
            with suppress(OSError):
                self._open_shared(os.path.abspath(folder))

    @staticmethod
    def _memory_file() -> int:
        if hasattr(os, "memfd_create"):
            return os.memfd_create("nccl-probe")
        # Python builds for an old C library, such as conda's, lack memfd_create.
        return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)

    def _keep(self, descriptor: int) -> int:
        self.files[descriptor] = os.fstat(descriptor).st_ino
        return descriptor

    def _open_shared(self, folder: str) -> None:
        path = os.path.join(folder, f"{os.getpid()}-{os.urandom(6).hex()}.probe")
        descriptor = self._keep(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644))
        self.path = path
        os.fchmod(descriptor, 0o644)
        # The kernel drops this lock when the process dies, however it dies, and a fork does not inherit it.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _still_ours(self, descriptor: int) -> bool:
        """A job may close every descriptor and open files of its own under the same numbers."""
        try:
            return os.fstat(descriptor).st_ino == self.files[descriptor]
        except OSError:
            return False

    def write(self, record: Json, pace: str = "null") -> None:
        data = encode(record, pace)
        for descriptor in list(self.files):
            if not self._still_ours(descriptor):
                raise RuntimeError("the job closed the probe's file")
            try:
                os.pwrite(descriptor, data, 0)
            except OSError:
                # An empty file tells the daemon that it is blind; an old record would look like a stall.
                os.ftruncate(descriptor, 0)

    def unlink(self) -> None:
        if self.path:
            path, self.path = self.path, None
            with suppress(OSError):
                os.unlink(path)

    def forget(self) -> None:
        """In a forked child: the files are the parent's."""
        for descriptor in self.files:
            if self._still_ours(descriptor):
                close(descriptor)
        self.files, self.path = {}, None
