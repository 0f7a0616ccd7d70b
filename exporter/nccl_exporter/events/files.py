"""What the log source says about the files that it follows."""

from collections.abc import Hashable

from msgspec import Struct

from nccl_exporter.events.base import Event, Instant
from nccl_exporter.events.logs import LogEvent

FileId = tuple[int, int]  # device and inode


class ProcessLog(Struct, frozen=True):
    """A regular file that a training process writes its output to."""

    file_id: FileId
    path: str  # as the process sees it: a name for people, never opened
    open_path: str  # `<procfs>/<pid>/fd/<n>`; what it opens must prove to be `file_id`


class LogRead(Event, frozen=True):
    """New bytes in one log. It may hold no event: a log that grows is a sign of work."""

    path: str  # the name under which it was found; the same across rotations
    file_id: FileId
    events: tuple[LogEvent, ...]
    # Set when the bytes were there before an existing file was first seen: its modification time, the latest
    # moment at which an undated event can have happened. A file that has just been created has no such bytes.
    replayed_until: float | None = None
    is_written_since: bool = False  # those bytes go on with other things, so a failure in them may be far older
    at: Instant | None = None  # when they were read, since steps may wait in the queue

    def coalesce_key(self) -> Hashable | None:
        return None if self.events else ("log grew", self.path)


class LogClosed(Event, frozen=True):
    """The path is gone and its last file is drained."""

    path: str


class LogTotals(Event, frozen=True):
    files: int
    read_bytes: int
    unread_bytes: int

    def coalesce_key(self) -> Hashable:
        return "log totals"
