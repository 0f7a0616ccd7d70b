"""The calls into one of PyTorch's Flight Recorders. Each backend has its own."""

from __future__ import annotations

import pickle
import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple

from .entries import Entry, by_group, peers_in
from .garbage import without_collecting
from .pristine import get_ident, give_way

Dump = Callable[[bool, bool, bool], bytes]

_SCHEMA = "2."
_ENTRY_FIELDS = (
    "collective_seq_id",
    "op_id",
    "p2p_seq_id",
    "pg_id",
    "process_group",
    "profiling_name",
    "record_id",
    "retired",
    "state",
)
# What a changed signature or shape gives. Anything else, such as a CUDA error, may pass.
_SHAPE_ERRORS = (AttributeError, EOFError, LookupError, TypeError, ValueError, pickle.UnpicklingError)


class Counters(NamedTuple):
    """Each is the number of an operation, or -1. Sends and receives move them too, by a count of their own."""

    queued: int = -1
    started: int = -1  # needs timing
    done: int = -1


class Recorder:
    """A dump in a shape that is not known raises an error, and sets `failure` for good."""

    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._raw = b""
        self.status: dict[int, Counters] = {}  # by pg_id
        self.length = 0  # of the ring, when it was last read whole
        self.failure: str | None = None
        self.peers: dict[int, set[int]] = {}  # by pg_id: of the transfers in any reading
        self.spans: list[float] = []  # with timing, by the last whole reading: see `_spans`

    def twin(self) -> Recorder:
        """For another thread, whose polls must not hide a move from this one."""
        return Recorder(self._dump)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except _SHAPE_ERRORS as error:
            self.failure = f"{type(error).__name__}: {error}".splitlines()[0][:120]
            raise

    def poll(self) -> bool:
        """Read the counters, which takes microseconds and no CUDA call, and tell whether they moved."""
        with self._noting_failure():
            raw = self._dump(False, False, False)
            if raw == self._raw:
                return False
            before, self.status, self._raw = self.status, _status(pickle.loads(raw)), raw
        return self.status != before

    def knows(self, group_name: str) -> bool:
        """Whether a hook has announced that group to this recorder."""
        with self._noting_failure():
            return group_name in pickle.loads(self._dump(False, False, False))["pg_config"]

    def entries(self, newest: int = 0) -> dict[int, list[Entry]]:
        """Takes about 10 ms for each thousand in the ring, however few are wanted. See `released_gil`."""
        with self._noting_failure():
            entries = _entries(self._dump(True, False, False))
            give_way()
            self.length = len(entries)
            self._note_peers(entries)
            self.spans = _spans(entries) if any("duration_ms" in each for each in entries[:64]) else []
            give_way()
            wanted = by_group(entries[-newest:])
            give_way()
            return wanted

    def unfinished_entries(self, with_frames: bool) -> dict[int, list[Entry]]:
        """Takes a tenth as long as all of them, or a fifth with frames."""
        with self._noting_failure():
            with _no_lazy_imports():
                raw = self._dump(True, with_frames, True)
            entries = _entries(raw)
            self._note_peers(entries)
            return by_group(entries)

    def _note_peers(self, entries: list[Any]) -> None:
        for pg_id, title in {(entry["pg_id"], entry["profiling_name"]) for entry in entries if entry.get("is_p2p")}:
            self.peers.setdefault(pg_id, set()).update(peers_in([title]))


def _spans(entries: list[Any]) -> list[float]:
    """By turns, the Unix time at which an operation was called and how long it ran, as far as all have ended.

    Pairs would set off garbage collections while the entries are alive, and so bring a full one on.
    """
    spans: list[float] = []
    last = None
    for entry in entries:
        if not entry["retired"] and not entry.get("is_p2p"):  # The parts of a batch may never be.
            break
        # On nccl2, each part of a batch has the whole batch's duration.
        duration = entry.get("duration_ms")
        if duration is not None and (entry["pg_id"], duration) != last:
            spans += entry["time_created_ns"] / 1e9, duration / 1e3
        last = entry["pg_id"], duration
    return spans


def _status(document: Any) -> dict[int, Counters]:
    if not document["version"].startswith(_SCHEMA):
        raise ValueError(f"its schema is {document['version']}")
    return {
        int(pg_id): Counters(*(int(each[f"last_{word}_collective"]) for word in ("enqueued", "started", "completed")))
        for pg_id, each in document["pg_status"].items()
    }


def _entries(raw: bytes) -> list[Any]:
    entries: list[Any] = _load_without_collecting(raw)["entries"]
    missing = [name for entry in entries[-1:] for name in _ENTRY_FIELDS if name not in entry]
    if missing:
        raise ValueError(f"its entries have no {missing[0]}")
    return entries


def _load_without_collecting(raw: bytes) -> Any:
    """So many new objects would now and then set off a full garbage collection, which takes 0.1 s beside torch."""
    return without_collecting(partial(pickle.loads, raw))


@contextmanager
def _no_lazy_imports() -> Iterator[None]:
    """To name frames, torch asks for `torch._inductor`, which would load 900 modules and 130 MiB into the job."""
    namespace, thread = vars(sys.modules["torch"]), get_ident()
    lazily = namespace.get("__getattr__")
    if lazily is None:
        yield
        return

    def for_other_threads(name: str) -> object:
        if get_ident() == thread:
            raise AttributeError(name)
        return lazily(name)

    namespace["__getattr__"] = for_other_threads
    try:
        yield
    finally:
        namespace["__getattr__"] = lazily
