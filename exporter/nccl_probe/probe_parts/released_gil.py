"""Has PyTorch write out a whole ring while the rank's Python runs on.

Its binding holds the GIL for that, 5 to 10 ms for each thousand entries. The C++ function behind it needs no GIL unless
frames are asked for: PyTorch's own heartbeat monitor and control plane call it with none. Through ctypes, so can we.

Nothing is guessed. The function's exported name gives its arguments, and the string that it returns is opened and freed
by the C++ library's own functions. But ctypes cannot catch a C++ exception, so wherever one is not ruled out, or
anything else is unfamiliar, the binding is used.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType
from typing import Any

from .pristine import RLock
from .procfs import read_text
from .recorder import Dump

# PyTorch's own builds of the releases whose FlightRecorderDetail.hpp has been read. In them, `dump` throws only when
# memory is refused, and queries CUDA events under the recorder's lock. Read it again before adding a release.
_READ_RELEASES = re.compile(r"2\.(14|16)\.\d+\+(cpu|cu\d+)")
_STRING = "St7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
# By the binding's name, and whether it takes a backend's: the library, and the function in it.
_FUNCTIONS = {
    ("_dump_nccl_trace", False): ("libtorch_cuda.so", "_ZN4c10d15dump_nccl_traceB5cxx11Ebbb"),
    ("_dump_fr_trace", False): ("libtorch_cpu.so", "_ZN4c10d13dump_fr_traceB5cxx11Ebbb"),
    ("_dump_fr_trace", True): ("libtorch_cpu.so", f"_ZN4c10d13dump_fr_traceEbbbRKN{_STRING}E"),
}
_Room = ctypes.c_uint64 * 8  # for a string object, which takes half of it
_NO_MEMORY_LIMIT = re.compile(r"^Max (?:data size|address space) +unlimited ", re.MULTILINE)
_STRICT_OVERCOMMIT = "2"
_FORK_WAITS = 5.0


def with_released_gil(binding: Any, backend: str | None = None) -> Dump:
    """The same dump as the binding's."""
    usual: Dump = binding if backend is None else partial(binding, backend=backend)
    if _is_familiar(binding):
        with suppress(AttributeError, KeyError, OSError):
            return _DirectDump(usual, *_FUNCTIONS[binding.__name__, backend is not None], backend)
    return usual


def _is_familiar(binding: object) -> bool:
    """Other processors pass the room for a returned string in another way."""
    is_read = _READ_RELEASES.fullmatch(str(sys.modules["torch"].__version__)) is not None
    return is_read and isinstance(binding, BuiltinFunctionType) and os.uname().machine == "x86_64"


def may_be_refused_memory(procfs: str = "/proc") -> bool:
    """Otherwise a shortage ends in the kernel's killing a process, and never in an exception."""
    try:
        is_strict = read_text(f"{procfs}/sys/vm/overcommit_memory").strip() == _STRICT_OVERCOMMIT
        return is_strict or len(_NO_MEMORY_LIMIT.findall(read_text(f"{procfs}/self/limits"))) != 2
    except OSError:
        return True


def _function(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


class _DirectDump:
    def __init__(self, usual: Dump, library_name: str, function_name: str, backend: str | None) -> None:
        self._usual = usual
        path = os.path.join(sys.modules["torch"].__path__[0], "lib", library_name)
        # Only the first lets go of the GIL. The second also finds what that library is linked with.
        releasing, holding = ctypes.CDLL(path, os.RTLD_NOLOAD), ctypes.PyDLL(path, os.RTLD_NOLOAD)
        address, flag = ctypes.c_void_p, ctypes.c_bool
        self._data = _function(holding, f"_ZNK{_STRING}4dataEv", address, address)
        self._size = _function(holding, f"_ZNK{_STRING}4sizeEv", ctypes.c_size_t, address)
        self._destroy = _function(holding, f"_ZN{_STRING}D1Ev", None, address)
        self._names = [] if backend is None else [_Room()]
        self._dump = _function(releasing, function_name, None, address, flag, flag, flag, *[address] * len(self._names))
        if backend is not None:
            if may_be_refused_memory():
                raise OSError("making a string could throw")
            construct = _function(holding, f"_ZN{_STRING}C1EPKcRKS3_", None, address, ctypes.c_char_p, address)
            construct(self._names[0], backend.encode(), _Room())  # The last is an allocator, which has no state.
        self._running = _lock_that_a_fork_awaits()

    def __call__(self, entries: bool, frames: bool, only_unfinished: bool) -> bytes:
        is_whole_ring = entries and not frames and not only_unfinished
        if not is_whole_ring or may_be_refused_memory() or not self._running.acquire(timeout=1):
            return self._usual(entries, frames, only_unfinished)
        text = _Room()
        try:
            self._dump(text, True, False, False, *self._names)
        finally:
            self._running.release()
        try:
            return ctypes.string_at(self._data(text), self._size(text))
        finally:
            self._destroy(text)


def _lock_that_a_fork_awaits() -> Any:
    """A child that was forked in the middle of a dump would inherit PyTorch's locks, held for ever."""
    lock = RLock()

    def release() -> None:
        with suppress(RuntimeError):  # The fork did not get it.
            lock.release()

    os.register_at_fork(
        before=partial(lock.acquire, timeout=_FORK_WAITS), after_in_parent=release, after_in_child=release
    )
    return lock
