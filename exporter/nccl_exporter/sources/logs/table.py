"""Every open log, once each however it was found. No file is touched while the lock is held."""

import math
import os
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable

from nccl_exporter import limits
from nccl_exporter.events.files import FileId, LogClosed
from nccl_exporter.sources.logs.opening import Opened, Refused, file_id
from nccl_exporter.sources.logs.reports import Reports
from nccl_exporter.sources.logs.tail import Bookmark, Scanner, Tail

PROCESS = "process"  # The owner of the logs of live ranks, which matter most when they are silent.
_SPARE_DESCRIPTORS = 512  # for scrapes and the other sources
_EVICTION_AGE_SECONDS = 60.0  # Without a margin, busy files would push each other out in turn.


def file_capacity() -> int:
    """Raise the soft limit on descriptors as far as is needed and allowed, and say how many logs fit."""
    wanted = limits.LOG_FILES + _SPARE_DESCRIPTORS
    soft, hard = (wanted if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < min(wanted, hard):
        soft = min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return min(limits.LOG_FILES, max(soft // 2, soft - _SPARE_DESCRIPTORS))


class FileTable:
    def __init__(
        self,
        reports: Reports,
        new_scanner: Callable[[], Scanner],
        assign: Callable[[Tail], None],
        replay_bytes: int,
        capacity: int,
    ) -> None:
        self.started = time.time()
        self.has_left_logs_out = False  # ever: for want of room, or after an error
        self._reports = reports
        self._new_scanner = new_scanner
        self._assign = assign
        self._replay_bytes = replay_bytes
        self._capacity = capacity
        self._lock = threading.Lock()
        self._tails: dict[FileId, Tail] = {}
        self._paths: Counter[str] = Counter()
        self._bookmarks: dict[FileId, Bookmark] = {}  # of closed files, oldest first
        self._evicted = 0
        self._stalest: list[tuple[float, Tail]] = []  # stalest last
        self._shut = False

    def __len__(self) -> int:
        return len(self._tails)

    @property
    def is_evicting(self) -> bool:
        return self._evicted > 0

    def claim(self, owner: Hashable, path: str, opened: Opened, *, whole: bool, after: Tail | None = None) -> Tail:
        """Follow a file, from its start if `whole`, once `after` is drained. The descriptor is taken over."""
        tail = None
        try:
            with self._lock:
                tail = self._tails.get(file_id(opened.status)) or self._add(owner, path, opened, whole, after)
                tail.claims.add(owner)
                tail.quiet_since = None
            return tail
        finally:
            if tail is None or tail.fd != opened.fd:
                os.close(opened.fd)

    def release(self, owner: Hashable, tail: Tail, linger: float) -> None:
        with self._lock:
            tail.claims.discard(owner)
            tail.linger = linger

    def close(self, tail: Tail, *, gone: bool, force: bool = False) -> bool:
        """Close the file, unless it has just been claimed again."""
        with self._lock:
            if tail.claims and not force:
                return False
            tail.closed = True
            self.has_left_logs_out |= force
            self._evicted -= tail.evicted
            del self._tails[tail.file_id]
            if not gone:
                self._bookmarks[tail.file_id] = tail.bookmark
                if len(self._bookmarks) > limits.LOG_FILES:
                    del self._bookmarks[next(iter(self._bookmarks))]
            self._paths[tail.path] -= 1
            if last := not self._paths[tail.path]:
                del self._paths[tail.path]
        self._reports.clear(tail)
        tail.predecessor = None
        tail.finish()
        if last:
            self._reports.emit(LogClosed(tail.path))
        tail.close()
        return True

    def shut(self) -> None:
        """Take no more files: a finder may return from a hung call long after the readers have gone."""
        with self._lock:
            self._shut = True

    def _add(self, owner: Hashable, path: str, opened: Opened, whole: bool, after: Tail | None) -> Tail:
        if self._shut or not self._make_room(math.inf if owner == PROCESS else opened.status.st_mtime):
            raise Refused("too_many_files")
        # One byte early, so that a tail which starts with a whole line keeps it.
        first = None if whole else max(0, opened.status.st_size - self._replay_bytes - 1)
        start = self._bookmarks.pop(file_id(opened.status), first)
        tail = self._tails[file_id(opened.status)] = Tail(path, opened, start, self._new_scanner, self._reports)
        tail.predecessor = after
        self._paths[path] += 1
        self._assign(tail)
        return tail

    def _make_room(self, modified: float) -> bool:
        """At the cap, the log that has been quiet for longest gives way to a newer one."""
        if len(self._tails) - self._evicted < self._capacity:
            return True
        self.has_left_logs_out = True
        if self._evicted > self._capacity // 8:  # Their descriptors stay open until the readers come round.
            return False
        while True:
            if not self._stalest:
                known = ((tail.modified, tail) for tail in self._tails.values() if _is_evictable(tail))
                self._stalest = sorted(known, key=lambda pair: -pair[0])
            if not self._stalest or self._stalest[-1][0] > modified - _EVICTION_AGE_SECONDS:
                return False
            then, tail = self._stalest.pop()
            if tail.modified == then and _is_evictable(tail):
                tail.evicted = True
                self._evicted += 1
                return True


def _is_evictable(tail: Tail) -> bool:
    return not (tail.evicted or tail.closed or PROCESS in tail.claims)
