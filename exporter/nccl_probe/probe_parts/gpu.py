"""Which GPU is the rank's. The driver is called through ctypes, which lets go of the GIL, and opens no context."""

from __future__ import annotations

import ctypes
import os
import sys

_CAPTURE_MODE_RELAXED = 2


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _with_context() -> list[int]:
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return []
    get_state, flags, active = _driver().cuDevicePrimaryCtxGetState, ctypes.c_uint(), ctypes.c_int()
    return [
        index
        for index in range(torch.cuda.device_count())
        if get_state(index, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value
    ]


def own_gpu(bound: int | None) -> str | None:
    """Its UUID. A rank may hold a context on every GPU; then the group's bound device or the launcher tells."""
    in_use = _with_context()
    local_rank = os.environ.get("LOCAL_RANK", "")
    guesses = [bound, in_use[0] if len(in_use) == 1 else None, int(local_rank) if local_rank.isdecimal() else None]
    index = next((index for index in guesses if index in in_use), None)
    uuid = index is not None and getattr(sys.modules["torch"].cuda.get_device_properties(index), "uuid", None)
    return f"GPU-{uuid}" if uuid else None


def bind_thread() -> bool:
    """Make this thread safe for event queries, which would open a context on GPU 0 or break a graph capture."""
    in_use = _with_context()
    if in_use:
        sys.modules["torch"].cuda.set_device(in_use[-1])
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))
    return bool(in_use)
