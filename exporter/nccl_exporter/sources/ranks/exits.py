"""Tells the moment at which a process exits, and so which rank went first, through a pidfd for each."""

import fcntl
import os
import select
import struct
from contextlib import suppress

# From linux/pidfd.h: a mask of what is asked for and given, and at the end the wait status.
_GET_INFO, _EXIT_INFO = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("Q52xi")


class Exits:
    def __init__(self) -> None:
        self._poller = select.poll()
        self._pidfds: dict[str, int] = {}

    def watch(self, key: str, pid: int) -> bool:
        """False on a kernel that has no pidfds."""
        with suppress(OSError, AttributeError):
            self._pidfds[key] = os.pidfd_open(pid)
            self._poller.register(self._pidfds[key], select.POLLIN)
        return key in self._pidfds

    def wait(self, seconds: float) -> list[str]:
        """The keys of those that have exited, as soon as there are any."""
        ready = dict(self._poller.poll(seconds * 1000))
        return [key for key, pidfd in self._pidfds.items() if pidfd in ready]

    def reaped_code(self, key: str) -> int | None:
        """Once its parent has reaped a process, /proc forgets its exit code. Linux 6.15 and later still give it."""
        with suppress(OSError, KeyError):
            given, status = _INFO.unpack(fcntl.ioctl(self._pidfds[key], _GET_INFO, _INFO.pack(_EXIT_INFO, 0)))
            if given & _EXIT_INFO:
                return os.waitstatus_to_exitcode(status)
        return None

    def forget(self, key: str) -> None:
        if (pidfd := self._pidfds.pop(key, None)) is not None:
            self._poller.unregister(pidfd)
            os.close(pidfd)
