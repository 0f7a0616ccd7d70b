"""Puts finders and readers on threads, and sums up how they are doing."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from nccl_exporter.events.base import CollectorHealth, Emit
from nccl_exporter.events.files import LogTotals, ProcessLog
from nccl_exporter.sources.logs.finder import Finder
from nccl_exporter.sources.logs.inotify import Watch, watch_folder
from nccl_exporter.sources.logs.mounts import mount_of, mount_points
from nccl_exporter.sources.logs.names import Pattern
from nccl_exporter.sources.logs.reader import Reader
from nccl_exporter.sources.logs.reports import COLLECTOR, Reports
from nccl_exporter.sources.logs.searcher import Searcher
from nccl_exporter.sources.logs.table import FileTable
from nccl_exporter.sources.logs.tail import Scanner, Tail
from nccl_exporter.sources.logs.worker_thread import WorkerThread
from nccl_exporter.text import printable


class Follower:
    def __init__(
        self,
        patterns: Sequence[str],
        emit: Emit,
        new_scanner: Callable[[], Scanner],
        replay_bytes: int,
        capacity: int,
        new_thread: Callable[[], WorkerThread] = WorkerThread,
        watch: Watch = watch_folder,
    ) -> None:
        self._watch = watch
        self._new_thread = new_thread
        self._reports = Reports(emit)
        self._table = FileTable(self._reports, new_scanner, self._assign, replay_bytes, capacity)
        self._lock = threading.RLock()
        self._readers: dict[int, tuple[Reader, WorkerThread]] = {}  # by device
        self._searchers: dict[Searcher, WorkerThread] = {}
        self._retired_bytes = 0
        self._finders = [Finder(Pattern(text), self._table, self._reports, self._search) for text in patterns if text]
        points = mount_points()
        by_mount = defaultdict(list)
        for finder in self._finders:
            by_mount[mount_of(finder.top, points)].append(finder)
        for finders in by_mount.values():
            self._search(*finders)

    def follow(self, logs: Collection[ProcessLog]) -> None:
        by_device = defaultdict(list)
        for log in logs:
            by_device[log.file_id[0]].append(log)
        with self._lock:
            for device in by_device.keys() | self._readers.keys():
                self._reader(device)[0].process_logs = by_device[device]

    def review(self, now: float) -> tuple[CollectorHealth, LogTotals]:
        """End the threads that have no work left, and report on the rest."""
        with self._lock:
            for device, (reader, thread) in list(self._readers.items()):
                if reader.idle:  # Every container has a device of its own.
                    thread.stop()
                    self._retired_bytes += reader.read_bytes
                    del self._readers[device]
            for searcher in [searcher for searcher in self._searchers if searcher.idle]:
                self._searchers.pop(searcher).stop()
            readers = [reader for reader, _ in self._readers.values()]
            problems = [problem for thread in self._threads() if (problem := thread.problem(now))]
        read_bytes = self._retired_bytes + sum(reader.read_bytes for reader in readers)
        totals = LogTotals(len(self._table), read_bytes, sum(reader.unread_bytes for reader in readers))
        return self._health(problems + self._reports.problems()), totals

    def close(self) -> None:
        self._table.shut()
        with self._lock:
            threads = self._threads()
        for thread in threads:
            thread.stop()
        deadline = time.monotonic() + 1.0  # One that has hung is left behind.
        for thread in threads:
            thread.join(deadline)

    def _health(self, problems: list[str]) -> CollectorHealth:
        if problems:
            return CollectorHealth(COLLECTOR, False, problems[0] + (" (and others)" if len(problems) > 1 else ""))
        missing = ", ".join(finder.pattern.text for finder in self._finders if finder.found_nothing)
        return CollectorHealth(COLLECTOR, True, missing and f"waiting for {printable(missing, 300)} to appear")

    def _threads(self) -> list[WorkerThread]:
        return [*(thread for _, thread in self._readers.values()), *self._searchers.values()]

    def _search(self, *finders: Finder) -> None:
        thread = self._new_thread()
        searcher = Searcher(finders, thread.wake, self._watch)
        with self._lock:
            thread.start(searcher)
            self._searchers[searcher] = thread

    def _assign(self, tail: Tail) -> None:
        with self._lock:
            reader, thread = self._reader(tail.file_id[0])
            reader.arrivals.append(tail)
        thread.wake()

    def _reader(self, device: int) -> tuple[Reader, WorkerThread]:
        if device not in self._readers:
            reader, thread = Reader(self._table, self._reports), self._new_thread()
            thread.start(reader)
            self._readers[device] = reader, thread
        return self._readers[device]
