"""Whether the rank's DataLoader workers are at work. Slow ones are hidden while another rank's are slower still."""

from __future__ import annotations

import os
from contextlib import suppress

from .procfs import LOADER_WORKER, read_text

_POLL = {"x86_64": "7", "aarch64": "73"}.get(os.uname().machine)  # The second is ppoll.
_FOUND_AGAIN_AFTER, _MOST_CHILDREN = 15, 64


def is_idle(syscall: str) -> bool:
    """An idle worker polls its one queue for 5 s. ppoll has its timeout elsewhere, so there any length counts."""
    words = syscall.split()
    return words[:1] == [_POLL] and words[2] == "0x1" and (_POLL != "7" or 4900 < int(words[3], 16) <= 5000)


class Workers:
    def __init__(self) -> None:
        self._pids: list[str] = []
        self._looks = 0

    def is_next_busy(self) -> bool | None:
        """Each call looks at another. None if there is none to look at."""
        if self._looks % _FOUND_AGAIN_AFTER == 0:
            self._pids = _workers()
        self._looks += 1
        with suppress(OSError):
            if self._pids:
                return not is_idle(read_text(f"/proc/{self._pids[self._looks % len(self._pids)]}/syscall"))
        return None


def _workers() -> list[str]:
    """Those that the main thread has forked."""
    with suppress(OSError):
        children = read_text(f"/proc/self/task/{os.getpid()}/children").split()[:_MOST_CHILDREN]
        return [pid for pid in children if read_text(f"/proc/{pid}/comm").startswith(LOADER_WORKER)]
    return []
