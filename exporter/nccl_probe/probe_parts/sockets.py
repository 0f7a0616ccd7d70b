"""Reads the counters of this process's TCP sockets. It opens none, and changes none."""

from __future__ import annotations

import ctypes
import os

from .traffic import TCP_INFO, Sockets

_TCP_INFO, _SO_COOKIE = (6, 11), (1, 57)  # level and option
_MOST_DESCRIPTORS = 4096


def own_sockets() -> Sockets:
    # The call never waits. Letting go of the GIL for each would take far longer than making it.
    getsockopt = ctypes.PyDLL(None).getsockopt
    value = ctypes.create_string_buffer(TCP_INFO.size)

    def has(descriptor: int, option: tuple[int, int], size: int) -> bool:
        length = ctypes.c_uint(size)
        return getsockopt(descriptor, *option, value, ctypes.byref(length)) == 0 and length.value == size

    sockets: Sockets = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")[-_MOST_DESCRIPTORS:]):
        if has(descriptor, _TCP_INFO, TCP_INFO.size):
            counters = TCP_INFO.unpack(value.raw)
            if has(descriptor, _SO_COOKIE, 8):
                sockets[int.from_bytes(value.raw[:8], "little")] = counters
    return sockets
