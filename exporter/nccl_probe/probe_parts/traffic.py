"""Bytes that a rank moves over TCP. /proc/PID/io leaves out `send` and `recv`, so sockets' counters are read."""

from __future__ import annotations

import struct
from typing import Dict, Tuple

# In the kernel's tcp_info: bytes acknowledged and received, and data segments in and out.
TCP_INFO = struct.Struct("=120xQQ16xII")
# Stores, keep-alives and heartbeats send a few small messages. A transfer fills its segments.
_LEAST_BYTES, _LEAST_SEGMENT = 4096, 512

Sockets = Dict[int, Tuple[int, ...]]  # the fields of TCP_INFO, by a number that is never reused


class Traffic:
    def __init__(self) -> None:
        self._sockets: Sockets | None = None
        self._total = 0

    def total(self, sockets: Sockets) -> int:
        """A running total of what moved in bulk between one look and the next."""
        for key, now in sockets.items() if self._sockets is not None else ():
            before = (self._sockets or {}).get(key, (0, 0, 0, 0))
            moved, segments = sum(now[:2]) - sum(before[:2]), sum(now[2:]) - sum(before[2:])
            if moved >= max(_LEAST_BYTES, _LEAST_SEGMENT * segments):
                self._total += moved
        self._sockets = sockets
        return self._total

    def forget(self) -> None:
        """What moves while nobody looks belongs to no pause."""
        self._sockets = None
