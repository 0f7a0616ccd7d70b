"""Polls the open logs of one device, so that a mount which hangs holds up only its own files."""

import errno
import os
from collections import deque
from collections.abc import Collection

from nccl_exporter.events.files import FileId, ProcessLog
from nccl_exporter.sources.logs.opening import Refused, open_process_log, real_path
from nccl_exporter.sources.logs.reports import Reports
from nccl_exporter.sources.logs.table import PROCESS, FileTable
from nccl_exporter.sources.logs.tail import Tail

POLL_SECONDS = 0.85
# Most of a node's logs never show a sign of training. Once one has had time to, it is polled less often.
BYSTANDER_AFTER_SECONDS, _BYSTANDER_POLL_SECONDS = 60.0, 4.0
DELETED_LINGER_SECONDS = 10.0  # An open descriptor keeps the disk space.
PROCESS_LINGER_SECONDS = 60.0  # The launcher writes its failure table after the ranks have died.
_VERIFY_SECONDS = 30.0  # A rewrite to the very same size shows only in the time.


class Reader:
    def __init__(self, table: FileTable, reports: Reports) -> None:
        self.touching = ""
        self.read_bytes = 0
        # Set by other threads.
        self.arrivals: deque[Tail] = deque()
        self.process_logs: Collection[ProcessLog] = ()
        self._table = table
        self._reports = reports
        self._tails: dict[Tail, float] = {}  # with the time of its arrival
        self._lively: dict[Tail, None] = {}  # those that are polled each time
        self._behind: dict[Tail, None] = {}  # in the order of their turns
        self._of_processes: dict[FileId, Tail | None] = {}
        self._next_poll = self._next_full_poll = self._next_verify = float("-inf")

    @property
    def unread_bytes(self) -> int:
        return sum(tail.unread for tail in self._behind.copy())

    @property
    def idle(self) -> bool:
        return not (self._tails or self.arrivals or self.process_logs or self._of_processes)

    def step(self, now: float) -> float:
        """Poll every file if that is due, or give one file that is behind its turn. Return the time to wait."""
        if now >= self._next_poll:
            self._next_poll = now + POLL_SECONDS
            self._follow_processes()
            self._poll(now)
        elif self._behind:
            self._read(next(iter(self._behind)), now)
        while self.arrivals:
            self._tails[self.arrivals[0]] = now  # Before it leaves the queue, or the reader could seem idle.
            tail = self.arrivals.popleft()
            self._lively[tail] = self._behind[tail] = None
        return 0.0 if self._behind else self._next_poll - now

    def close(self) -> None:
        for tail in (*self._tails, *self.arrivals):
            tail.close()

    def _poll(self, now: float) -> None:
        if verify := now >= self._next_verify:
            self._next_verify = now + _VERIFY_SECONDS
        for tail in self._due(now, everything=verify):
            self.touching = tail.path
            try:
                # A third of the cost of fstat, and this loop is all that an idle daemon does here.
                changed = os.lseek(tail.fd, 0, os.SEEK_END) != tail.offset
                if verify and not changed:
                    changed = os.fstat(tail.fd).st_mtime != tail.modified
            except OSError:
                changed = True
            if changed and tail not in self._behind and not tail.closed:
                self._read(tail, now)
            if tail.evicted or not tail.claims:
                self._close_if_done(tail, now)

    def _due(self, now: float, *, everything: bool) -> list[Tail]:
        if not (everything or now >= self._next_full_poll or self._table.is_evicting):
            return list(self._lively)
        self._next_full_poll = now + _BYSTANDER_POLL_SECONDS
        recently = now - BYSTANDER_AFTER_SECONDS
        self._lively = {
            tail: None
            for tail in self._lively
            if tail.has_had_events or self._tails[tail] > recently or PROCESS in tail.claims
        }
        return list(self._tails)

    def _read(self, tail: Tail, now: float) -> None:
        self._behind.pop(tail, None)
        self.touching = tail.path
        if (before := tail.predecessor) and before in self._tails:
            # The rotated file may have grown since it was last polled.
            if before not in self._behind:
                self._read(before, now)
            if before in self._behind:
                self._behind[tail] = None
                return
        tail.predecessor = None
        try:
            self.read_bytes += tail.read(now)
        except OSError as error:
            if error.errno == errno.ESTALE:  # Deleted by another host.
                self._close(tail, gone=True, force=True)
            else:
                self._reports.unreadable(tail, tail.path, error)
            return
        self._reports.clear(tail)
        if tail.has_had_events:
            self._lively[tail] = None
        if tail.unread:
            self._behind[tail] = None

    def _close_if_done(self, tail: Tail, now: float) -> None:
        if tail.closed or (tail in self._behind and not tail.evicted):
            return
        if tail.quiet_since is None:
            tail.quiet_since = now
        quiet = now - tail.quiet_since
        if tail.evicted or quiet >= DELETED_LINGER_SECONDS:
            gone = _is_deleted(tail)
            if tail.evicted or gone or quiet >= tail.linger:
                self._close(tail, gone=gone, force=tail.evicted)

    def _close(self, tail: Tail, *, gone: bool, force: bool) -> None:
        if self._table.close(tail, gone=gone, force=force):
            self._behind.pop(tail, None)
            self._lively.pop(tail, None)
            self._tails.pop(tail, None)

    def _follow_processes(self) -> None:
        logs = self.process_logs
        for gone in self._of_processes.keys() - {log.file_id for log in logs}:
            self._reports.clear(gone)
            if tail := self._of_processes.pop(gone):
                self._table.release(PROCESS, tail, PROCESS_LINGER_SECONDS)
        for log in logs:
            tail = self._of_processes.get(log.file_id)
            if tail is None or tail.closed:
                self._of_processes[log.file_id] = self._open(log)

    def _open(self, log: ProcessLog) -> Tail | None:
        self.touching = log.path
        try:
            tail = self._table.claim(PROCESS, log.path, open_process_log(log), whole=False)
        except (FileNotFoundError, ProcessLookupError):
            return None
        except OSError as error:
            self._reports.unreadable(log.file_id, log.path, error)
            return None
        except Refused as refusal:
            if log.file_id not in self._of_processes:
                self._reports.dropped(refusal.args[0], log.path)
            self._reports.blind(log.file_id, refusal.args[0], log.path)
            return None
        self._reports.clear(log.file_id)
        if tail in self._tails:
            self._lively[tail] = None
        return tail


def _is_deleted(tail: Tail) -> bool:
    try:
        # NFS renames a deleted file that is still open, and its folder cannot be removed until it is closed.
        return os.fstat(tail.fd).st_nlink == 0 or os.path.basename(real_path(tail.fd)).startswith(".nfs")
    except OSError:
        return True
