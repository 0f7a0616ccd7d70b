"""Follows the ranks whose probes keep a file in a shared folder. This needs no sight of their processes."""

import fcntl
import os
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from nccl_exporter import limits
from nccl_exporter.events.base import CollectorHealth, Dropped, Emit, Instant
from nccl_exporter.events.ranks import Process, Proof, RankGone, RankSeen
from nccl_exporter.sources.base import LONGEST_PAUSE, Source, next_tick, poll
from nccl_exporter.sources.procfs import open_regular, started_at
from nccl_exporter.sources.ranks.records import RecordReader

_FLOCK = struct.Struct("hhqqi4x")
_MAX_ENTRIES = 4 * limits.PROCESSES
_DEAD_FILE_AGE = 10
# The daemon cannot tell whether a pod still has an empty folder mounted, and no pod outlives this.
_EMPTY_FOLDER_AGE = 90 * 86400


def _is_locked(descriptor: int) -> bool:
    """The probe holds a lock for as long as its process lives. Asking takes no lock."""
    answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


@dataclass(slots=True)
class _Followed:
    reader: RecordReader
    pod_uid: str | None
    process: Process | None = None


class ProbeFolderSource(Source):
    name = "probe"

    def __init__(self, folder: str | None) -> None:
        """With no folder, probes are read through /proc alone."""
        self._folder = folder
        self._followed: dict[str, _Followed] = {}
        self._refused: set[str] = set()

    def run(self, emit: Emit, stop: threading.Event) -> None:
        poll(self.look, emit, stop)

    def look(self, emit: Emit) -> float:
        health = CollectorHealth(self.name, True)
        if self._folder:
            try:
                refused, self._refused = self._refused, set()
                self._discover(os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY), None, refused, emit)
            except OSError as error:
                health = CollectorHealth(self.name, False, f"cannot read {self._folder}: {error.strerror}")
        now = Instant(time.monotonic(), time.time())
        for key in list(self._followed):
            self._read(key, now, emit)
        emit(health)
        ended = time.monotonic()
        return next_tick(ended) - ended if self._folder else LONGEST_PAUSE

    def _discover(self, folder: int, pod_uid: str | None, refused: set[str], emit: Emit) -> None:
        """Works through descriptors, and closes `folder`, so that a link swapped in meanwhile leads nowhere."""
        try:
            with os.scandir(folder) as entries:
                for _, entry in zip(range(_MAX_ENTRIES), entries, strict=False):
                    key = f"file:{pod_uid or ''}/{entry.name}"
                    try:
                        if pod_uid is None and entry.is_dir(follow_symlinks=False):
                            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                            self._discover(os.open(entry.name, flags, dir_fd=folder), entry.name, refused, emit)
                            if time.time() - entry.stat(follow_symlinks=False).st_mtime > _EMPTY_FOLDER_AGE:
                                with suppress(OSError):
                                    os.rmdir(entry.name, dir_fd=folder)
                        elif entry.name.endswith(".probe") and key not in self._followed:
                            self._open(key, entry.name, folder, pod_uid)
                    except FileNotFoundError:
                        continue
                    except OSError as error:
                        self._refused.add(key)
                        if key not in refused:
                            reason = "stale" if isinstance(error, ProcessLookupError) else "not_a_record_file"
                            emit(Dropped(self.name, reason, detail=f"{key}: {error}"))
        finally:
            os.close(folder)

    def _open(self, key: str, name: str, folder: int, pod_uid: str | None) -> None:
        # A share for each pod, so that one tenant cannot crowd out the others.
        siblings = sum(followed.pod_uid == pod_uid for followed in self._followed.values())
        if len(self._followed) >= limits.PROCESSES or (pod_uid and siblings >= limits.PROCESSES // 8):
            raise OSError("too many probes")
        descriptor = open_regular(name, dir_fd=folder, follow=False)
        if _is_locked(descriptor):
            self._followed[key] = _Followed(RecordReader(descriptor, key), pod_uid)
            return
        age = time.time() - os.fstat(descriptor).st_mtime
        os.close(descriptor)
        if age > _DEAD_FILE_AGE:
            try:
                os.unlink(name, dir_fd=folder)
            except OSError:
                raise ProcessLookupError("its process is gone") from None

    def _read(self, key: str, now: Instant, emit: Emit) -> None:
        followed = self._followed[key]
        alive = _is_locked(followed.reader.descriptor)
        record = followed.reader.read(emit)
        if not alive:
            del self._followed[key]
            followed.reader.close()
            emit(RankGone(key=key, at=now, record=record))
            return
        if followed.process is None and record:
            started = started_at(record.start_ticks)
            followed.process = Process(key=key, started=started, proof=Proof.PROBE_FILE, pod_uid=followed.pod_uid)
        if followed.process:
            emit(RankSeen(process=followed.process, at=now.mono, record=record))
