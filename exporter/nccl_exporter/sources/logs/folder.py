"""One searched folder: the logs in it, and how each changed since the last look."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from nccl_exporter.events.files import FileId
from nccl_exporter.sources.logs.names import rotated_from
from nccl_exporter.sources.logs.opening import Refused, file_id, open_found
from nccl_exporter.sources.logs.reports import Reports
from nccl_exporter.sources.logs.table import FileTable
from nccl_exporter.sources.logs.tail import Tail

# A hung job that still holds a renamed log is silent until its timeout, which is 30 minutes at most by default.
RENAMED_LINGER_SECONDS = 35 * 60.0
_ACTIVE_SECONDS = 120.0


class Copy(NamedTuple):
    """A rotated copy of a log, as one listing saw it."""

    modified: float
    file_id: FileId


class FolderLogs:
    def __init__(self, path: str, table: FileTable, reports: Reports) -> None:
        self.path = path
        self.unsettled = False  # something here can change while the folder's own time stands still
        self._table = table
        self._reports = reports
        self._tails: dict[str, Tail | None] = {}  # by name, for as long as the log or a copy of it is there
        self._held: set[str] = set()
        self._refused: dict[str, str] = {}
        self._copies: set[Copy] = set()
        self._listed: dict[str, FileId | None] = {}

    def __len__(self) -> int:
        return len(self._held)

    def update(self, names: set[str], wants: Callable[[str], bool], real_root: str | None, *, first: bool) -> None:
        """Take in a listing. What the `first` one holds was written before the daemon could see it."""
        known = names | self._tails.keys()
        logs: dict[str, os.stat_result | None] = {}
        copies: dict[str, dict[Copy, str]] = defaultdict(dict)
        for name in names:
            original = rotated_from(name, known)
            if original is not None and wants(original) and name not in self._held:
                if status := self._stat(name):
                    copies[original][Copy(status.st_mtime, file_id(status))] = name
            elif wants(name):
                logs[name] = self._stat(name)
        all_copies = {copy for found in copies.values() for copy in found}
        self.unsettled = all_copies != self._copies
        # Newest first, in case not all of them fit.
        for name in sorted(logs.keys() | self._tails.keys(), key=lambda name: -_modified(logs.get(name))):
            status, tail = logs.get(name), self._tails.get(name)
            if status and tail and name in self._held and not tail.closed and tail.file_id == file_id(status):
                continue
            self._release(name)
            if not first and not (status and tail and tail.file_id == file_id(status)):
                # The log may have been rotated more than once since the last look.
                for copy in sorted(copies[name].keys() - self._copies):
                    if tail or (copy.modified > self._table.started and _is_active(copy.modified)):
                        self._follow(name, copies[name][copy], real_root, whole=True)
                        self._release(name)
            if name in logs:
                # Only a new file is read in full: one that had to wait its turn may have a long past.
                new = not first and status is not None and self._listed.get(name, ()) not in (file_id(status), None)
                self._follow(name, name, real_root, whole=new and _is_active(_modified(status)))
            elif not copies[name]:
                self._forget(name)
        self._copies = all_copies
        self._listed = {name: file_id(status) if status else None for name, status in logs.items()}

    def close(self) -> None:
        for name in list(self._tails):
            self._release(name)
            self._forget(name)
        self._listed = {}

    def _stat(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(os.path.join(self.path, name))
        except OSError:
            return None  # Opening it will tell why.

    def _follow(self, name: str, actual_name: str, real_root: str | None, *, whole: bool) -> None:
        path = os.path.join(self.path, name)
        before = self._tails.setdefault(name, None)
        try:
            opened = open_found(os.path.join(self.path, actual_name), real_root)
            self._tails[name] = self._table.claim((self, name), path, opened, whole=whole, after=before)
        except FileNotFoundError:
            self.unsettled = True
        except OSError as error:
            self._reports.unreadable((self, name), path, error)
            self.unsettled = True
        except Refused as refusal:
            self._refuse(name, refusal.args[0])
        else:
            self._held.add(name)
            self._refused.pop(name, None)
            self._reports.clear((self, name))

    def _refuse(self, name: str, reason: str) -> None:
        path = os.path.join(self.path, name)
        if self._refused.get(name) != reason:
            self._refused[name] = reason
            self._reports.dropped(reason, path)
        if reason == "too_many_files" and _is_active(_modified(self._stat(name))):
            self._reports.blind((self, name), reason, path)
            self.unsettled = True
        else:
            self._reports.clear((self, name))

    def _release(self, name: str) -> None:
        if name in self._held and (tail := self._tails[name]):
            self._held.remove(name)
            self._table.release((self, name), tail, RENAMED_LINGER_SECONDS)

    def _forget(self, name: str) -> None:
        del self._tails[name]
        self._refused.pop(name, None)
        self._reports.clear((self, name))


def _modified(status: os.stat_result | None) -> float:
    return status.st_mtime if status else 0.0


def _is_active(modified: float) -> bool:
    return modified > time.time() - _ACTIVE_SECONDS
