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
        # The order guards against a rotation in mid-look: a log is examined after the copies that are taken as
        # read, and before those that are caught up on. Whatever is opened must be the file that was examined.
        copies = self._find_copies(names, wants)
        rotated = {name for found in copies.values() for name in found.values()}
        logs = {name: self._stat(name) for name in names - rotated if wants(name)}
        changed = [name for name in logs.keys() | self._tails.keys() if not self._holds(name, logs.get(name))]
        replaced = set() if first else {name for name in changed if not self._is_same(name, logs.get(name))}
        latest = self._find_copies(self._list_again(names), wants) if replaced else {}
        seen = {copy for found in copies.values() for copy in found}
        self.unsettled = seen != self._copies
        for name in sorted(changed, key=lambda name: -_modified(logs.get(name))):  # Not all of them may fit.
            self._release(name)
            if name in replaced:
                seen -= copies.get(name, {}).keys() - self._copies
                seen |= self._catch_up(name, latest.get(name, {}), real_root)
            if name in logs:
                status = logs[name]
                found = file_id(status) if status else None
                # Only a new file is read in full: one that had to wait its turn may have a long past.
                new = not first and self._listed.get(name, ()) not in (found, None)
                self._follow(name, name, found, real_root, whole=new and _is_active(_modified(status)))
            elif name not in copies:
                self._forget(name)
        self._copies = seen
        self._listed = {name: file_id(status) if status else None for name, status in logs.items()}

    def close(self) -> None:
        for name in list(self._tails):
            self._release(name)
            self._forget(name)
        self._listed = {}

    def _is_same(self, name: str, status: os.stat_result | None) -> bool:
        tail = self._tails.get(name)
        return bool(status and tail and tail.file_id == file_id(status))

    def _holds(self, name: str, status: os.stat_result | None) -> bool:
        tail = self._tails.get(name)
        return name in self._held and self._is_same(name, status) and not (tail and tail.closed)

    def _find_copies(self, names: set[str], wants: Callable[[str], bool]) -> dict[str, dict[Copy, str]]:
        """The rotated copies of each log, with their present names."""
        known = names | self._tails.keys()
        copies: dict[str, dict[Copy, str]] = defaultdict(dict)
        for name in names - self._held:
            original = rotated_from(name, known)
            if original is not None and wants(original) and (status := self._stat(name)):
                copies[original][Copy(status.st_mtime, file_id(status))] = name
        return copies

    def _catch_up(self, name: str, copies: dict[Copy, str], real_root: str | None) -> set[Copy]:
        """Follow the files that the log has been rotated into since the last look. Return the copies dealt with."""
        done = set(copies)
        followed = self._tails.get(name) is not None
        for copy in sorted(copies.keys() - self._copies):
            if followed or (copy.modified > self._table.started and _is_active(copy.modified)):
                self._follow(name, copies[copy], copy.file_id, real_root, whole=True)
                if name not in self._held:
                    done.remove(copy)
                self._release(name)
        return done

    def _list_again(self, names: set[str]) -> set[str]:
        try:
            return set(os.listdir(self.path))
        except OSError:
            return names

    def _stat(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(os.path.join(self.path, name))
        except OSError:
            return None  # Opening it will tell why.

    def _follow(
        self, name: str, actual_name: str, expected: FileId | None, real_root: str | None, *, whole: bool
    ) -> None:
        path = os.path.join(self.path, name)
        before = self._tails.setdefault(name, None)
        try:
            opened = open_found(os.path.join(self.path, actual_name), real_root, expected)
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
