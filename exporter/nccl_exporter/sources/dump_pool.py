"""Reads Flight Recorder dumps in parallel, in workers whose memory and time are capped.

Refusing globals does not make the standard unpickler safe: a few bytes can have it allocate gigabytes for its memo,
hash nested tuples for years, or overflow the stack. Such a file costs one worker, and the others still count.
"""

import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace
from pebble import ProcessExpired, ProcessPool

from nccl_exporter import limits
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.parsers.recorder import parse_dump

_MOST_WORKERS = 8
# Of the CPU, so that a busy machine refuses nothing. A real dump takes under a tenth of this.
_SECONDS, _SECONDS_PER_MIB = 2.0, 0.5


class DumpPool:
    """`dumps` and `problems` are whole once `finish` has returned."""

    def __init__(self) -> None:
        self.dumps: list[RecorderDump] = []
        self.problems: list[str] = []
        self._workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        # Any other way to start a worker would run the main script of a program that calls us again.
        self._pool = ProcessPool(self._workers, initializer=_confine, context=multiprocessing.get_context("fork"))
        self._pending: deque[tuple[str, Future[RecorderDump]]] = deque()
        self._members: dict[tuple[int, ...], tuple[int, ...]] = {}

    def add(self, data: bytes, name: str) -> None:
        if len(data) > limits.DUMP_BYTES:
            self.problems.append(f"{name}: the dump is larger than {limits.DUMP_BYTES // limits.MIB} MiB")
            return
        self._pending.append((name, self._pool.schedule(_parse, [data, name])))
        if len(self._pending) > 2 * self._workers:
            self._collect()

    def finish(self) -> None:
        while self._pending:
            self._collect()

    def close(self) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        self._pool.join()

    def _collect(self) -> None:
        name, future = self._pending.popleft()
        try:
            dump = future.result()
        except Exception as error:
            self.problems.append(f"{name}: {_explain(error)}")
            return
        # The dumps of a large job share one copy of its world.
        groups = (replace(each, members=self._members.setdefault(each.members, each.members)) for each in dump.groups)
        self.dumps.append(replace(dump, groups=tuple(groups)))


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"reading it takes over {limits.DUMP_MEMORY_BYTES // limits.MIB} MiB, which a real dump never does"
    if isinstance(error, ProcessExpired):
        is_slow = error.exitcode == -signal.SIGPROF
        return f"{'reading it takes too long' if is_slow else 'it crashed the reader'}, which a real dump never does"
    return str(error) if isinstance(error, ValueError) else "the dump is damaged"


def _confine() -> None:
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    outer = resource.getrlimit(resource.RLIMIT_AS)[0]
    cap = min(limit for limit in (held + limits.DUMP_MEMORY_BYTES, outer) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # Collecting while a dump's many objects are made would double the time.
    gc.freeze()
    gc.disable()


def _parse(data: bytes, name: str) -> RecorderDump:
    signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_PER_MIB * len(data) / limits.MIB)
    gc.collect()
    try:
        return parse_dump(data, name)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
