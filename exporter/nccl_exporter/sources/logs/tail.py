"""One open log file, and how far it has been read."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from nccl_exporter.events.base import Instant
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.logs import LogEvent
from nccl_exporter.limits import KIB
from nccl_exporter.parsers.teardown import ends_in_teardown
from nccl_exporter.sources.logs import content
from nccl_exporter.sources.logs.opening import Opened, file_id
from nccl_exporter.sources.logs.reports import Reports

log = logging.getLogger(__name__)

CHUNK_BYTES = 512 * KIB
_OVERLAP_BYTES = 256
_QUIET_READ_SECONDS = 10.0
_ABANDONED_SECONDS = 60.0
_LINE_END = re.compile(rb"[\r\n]")


class Scanner(Protocol):
    @property
    def overlong_lines(self) -> int: ...
    def feed(self, chunk: bytes, /) -> Sequence[LogEvent]: ...
    def peek(self) -> Sequence[LogEvent]: ...
    def finish(self) -> Sequence[LogEvent]: ...


class Bookmark(NamedTuple):
    """Where reading stopped, with proof of the bytes just before: an inode number alone may have been reused."""

    offset: int
    overlap_bytes: int
    overlap_hash: int


class Tail:
    """The table decides how long it stays open. Reading belongs to the reader's thread."""

    def __init__(
        self,
        path: str,
        opened: Opened,
        start: int | Bookmark | None,
        new_scanner: Callable[[], Scanner],
        reports: Reports,
    ) -> None:
        """What lies after `start` is replayed as old. With no start, the file is new and all of it is news."""
        self.path = path
        self.fd = opened.fd
        self.file_id = file_id(opened.status)
        self.size = opened.status.st_size
        self.modified = opened.status.st_mtime
        self.bookmark = start if isinstance(start, Bookmark) else Bookmark(start or 0, 0, hash(b""))
        self.offset = self.bookmark.offset
        self.claims: set[Hashable] = set()
        self.linger = 0.0  # how long it may be quiet, with no claim left, before it is closed
        self.quiet_since: float | None = None
        self.predecessor: Tail | None = None
        self.has_had_events = False
        self.evicted = False
        self.closed = False
        self._old_bytes, self._old_modified = 0 if start is None else self.size, self.modified
        self._mid_line = isinstance(start, int) and start > 0
        self._new_scanner = new_scanner
        self._scanner: Scanner | None = None
        self._overlong_lines = 0
        self._reports = reports
        self._reported: set[str] = set()
        self._announced = float("-inf")

    @property
    def unread(self) -> int:
        return 0 if self.closed else max(0, self.size - self.offset)

    def read(self, now: float) -> int:
        """Read one chunk at most, and return its length."""
        status = os.fstat(self.fd)
        unread = self.unread
        self.size, self.modified = status.st_size, status.st_mtime
        window = self._read_window()
        overlap = self.bookmark.overlap_bytes
        if self.size < self.offset or hash(window[:overlap]) != self.bookmark.overlap_hash:
            self._start_over(lost=unread > 0)
            window, overlap = self._read_window(), 0
        end = len(window)
        if end - overlap == CHUNK_BYTES:
            # The rest of a line waits for the next read, which saves the framer two copies of the chunk.
            end = window.rfind(b"\n", end - CHUNK_BYTES // 8) + 1 or end
        chunk = window[overlap:end]
        if not chunk:
            self.size = self.offset  # Some file systems promise bytes that they do not deliver yet.
            return 0
        replayed_until = self._old_modified if self.offset < self._old_bytes else None
        self._move(self.offset + len(chunk), window[max(0, end - _OVERLAP_BYTES) : end])
        self.quiet_since = None
        events = self._scan(chunk)
        ends_replay = replayed_until is not None and self.offset >= self._old_bytes
        is_long_idle = time.time() - self._old_modified > _ABANDONED_SECONDS
        if ends_replay and is_long_idle and self._scanner and not chunk.endswith(b"\n"):
            # Whatever is written next would end the last line, and make it news.
            events += self._guarded(self._scanner.finish)
            self._scanner, self._overlong_lines = None, 0
        if events or now - self._announced >= _QUIET_READ_SECONDS:
            self._announced = now
            is_written_since = replayed_until is not None and not (ends_replay and ends_in_teardown(chunk))
            self._announce(events, replayed_until, is_written_since)
        return len(chunk)

    def finish(self) -> None:
        """Let a last line with no newline count."""
        if self._scanner and (events := self._guarded(self._scanner.finish)):
            self._announce(events, self.modified)
        self._scanner, self._overlong_lines = None, 0

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A failing mount may complain, but the descriptor is freed.
            os.close(self.fd)

    def _read_window(self) -> bytes:
        """The next chunk, after the bytes that should precede it. Old and new bytes never share a chunk."""
        end = min(self._old_bytes, self.size) if self.offset < self._old_bytes else self.size
        overlap = self.bookmark.overlap_bytes
        return os.pread(self.fd, overlap + max(0, min(CHUNK_BYTES, end - self.offset)), self.offset - overlap)

    def _move(self, offset: int, overlap: bytes) -> None:
        # A network file system may show NULs where data has yet to arrive, so they prove nothing.
        overlap = overlap[overlap.rfind(0) + 1 :]
        self.offset = offset
        self.bookmark = Bookmark(offset, len(overlap), hash(overlap))

    def _start_over(self, *, lost: bool) -> None:
        if lost and self._scanner:
            self._reports.dropped("truncated", self.path)
        if self._scanner:
            self._old_bytes = 0
        self.finish()
        self._move(0, b"")
        self._mid_line = False

    def _scan(self, chunk: bytes) -> list[LogEvent]:
        if chunk[0] == 0 and not (chunk := chunk.lstrip(b"\0")):
            self._skip_hole()
            return []
        if self._mid_line:
            line_end = _LINE_END.search(chunk)
            self._mid_line = line_end is None
            chunk = chunk[line_end.end() :] if line_end else b""
        if not self._reported and (flaw := content.flaw(chunk)):
            self._report_once(flaw)
        if self.unread > CHUNK_BYTES and content.is_binary(chunk):
            self._report_once("binary")
            self._move(self.size - CHUNK_BYTES, b"")  # Perhaps a checkpoint: only its end is worth a look.
            return []
        scanner = self._scanner = self._scanner or self._new_scanner()
        events = self._guarded(lambda: scanner.feed(chunk))
        if not self.unread:
            events += self._guarded(scanner.peek)
        if self._scanner and scanner.overlong_lines > self._overlong_lines:
            self._reports.dropped("overlong_line", self.path, scanner.overlong_lines - self._overlong_lines)
            self._overlong_lines = scanner.overlong_lines
        return events

    def _skip_hole(self) -> None:
        """A writer that does not append leaves one when its file is truncated."""
        try:
            self._move(os.lseek(self.fd, self.offset, os.SEEK_DATA), b"")
        except OSError:
            self._move(max(self.size, self.offset), b"")

    def _guarded(self, scan: Callable[[], Sequence[LogEvent]]) -> list[LogEvent]:
        """Whatever one file does to the parser must not reach the other files."""
        try:
            return list(scan())
        except Exception:
            log.debug("the parser failed", exc_info=True)
            self._reports.dropped("parser_error", self.path)
            self._scanner, self._overlong_lines = None, 0
            return []

    def _report_once(self, reason: str) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            self._reports.dropped(reason, self.path)

    def _announce(self, events: list[LogEvent], replayed_until: float | None, is_written_since: bool = False) -> None:
        self.has_had_events |= bool(events)
        at = Instant(time.monotonic(), time.time())
        self._reports.emit(LogRead(self.path, self.file_id, tuple(events), replayed_until, is_written_since, at))
