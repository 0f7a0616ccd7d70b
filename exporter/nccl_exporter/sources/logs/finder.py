"""Searches for the files of one pattern, as far as one mount reaches.

A search stats each folder and lists only those that changed. It is repeated on a timer, which is all that
network file systems allow; inotify only brings the next search forward.
"""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from nccl_exporter import limits
from nccl_exporter.sources.logs.folder import FolderLogs
from nccl_exporter.sources.logs.mounts import local_devices, mount_points
from nccl_exporter.sources.logs.names import Pattern, States
from nccl_exporter.sources.logs.opening import is_within
from nccl_exporter.sources.logs.reports import Reports
from nccl_exporter.sources.logs.table import FileTable

_SETTLE_SECONDS = 2.0  # A folder's time is coarse: a second change within one tick of it leaves no trace.
_RELIST_SECONDS = 60.0  # Finds what leaves no trace either: a stale cache, a file that now fits under the cap.
_LOCAL_RELIST_SECONDS = 600.0  # where neither can be
_NEVER = float("-inf")


@dataclass(eq=False, slots=True)
class _Folder:
    logs: FolderLogs
    states: States
    first: bool  # Its files may be older than the search.
    version: tuple[int, int] | None = None
    changed_at: float = 0.0
    listed_at: float = _NEVER  # once it had settled
    is_local: bool = False
    has_links: bool = False
    children: dict[str, States] = field(default_factory=dict)


class Finder:
    def __init__(
        self,
        pattern: Pattern,
        table: FileTable,
        reports: Reports,
        branch_off: Callable[["Finder"], None],
        mount: tuple[str, States] | None = None,
    ) -> None:
        """`branch_off` is given a finder for each `mount` met on the way, to run on a thread of its own."""
        self.pattern = pattern
        self.top, self._states = mount or (pattern.root, pattern.start)
        self.touching = ""
        self.retired = False
        self.covers_tree = False  # It saw every folder under `top`, so inotify would watch nothing in vain.
        self.is_branch = mount is not None
        self._table = table
        self._reports = reports
        self._branch_off = branch_off
        self._folders: dict[str, _Folder] = {}
        self._branches: dict[str, Finder] = {}
        self._named_file = _Folder(FolderLogs(os.path.dirname(pattern.text), table, reports), frozenset(), True)
        self._mounts: frozenset[str] | None = None
        self._local_devices: frozenset[int] | None = None
        self._real_root = ""
        self._first = True
        self._pruned = self._overflowed = self._has_failed = False

    @property
    def folders(self) -> int:
        return len(self._folders)

    @property
    def top_inode(self) -> int | None:
        top = self._folders.get(self.top)
        return top.version[0] if top and top.version else None

    @property
    def found_nothing(self) -> bool:
        return not (self._first or self._folders or self._named_file.logs)

    @property
    def needs_no_timer(self) -> bool:
        """Whether a watch of the whole tree hears of all that the next search could find."""
        if not self.covers_tree or not self._folders or self._has_failed or self._table.has_left_logs_out:
            return False
        return all(each.is_local and not each.has_links and not each.logs.unsettled for each in self._folders.values())

    def search(self, now: float) -> None:
        self.touching = self.top
        self._mounts, self._local_devices, self._real_root = None, None, ""
        self._has_failed = False
        top, states = self.top, self._states
        if not self.is_branch:
            # A name such as run[1].log is taken literally if it exists.
            mode = _mode(self.pattern.text)
            if stat.S_ISDIR(mode):
                top, states = self.pattern.text, self.pattern.everything
            elif mode or top == self.pattern.text:
                top = ""
            self._search_named_file(bool(mode) and not top, now)
        self._walk(top, states, now)
        self._first = False

    def close(self) -> None:
        self._named_file.logs.close()
        self._walk("", frozenset(), 0.0)

    def _search_named_file(self, present: bool, now: float) -> None:
        folder, name = self._named_file, os.path.basename(self.pattern.text)
        if present or folder.logs:
            try:
                status = os.stat(folder.logs.path)
                stale = self._is_stale(folder, status, now)
                if not stale and not os.path.islink(self.pattern.text):
                    return
                names = {other for other in os.listdir(folder.logs.path) if other.startswith(name)}
            except OSError:
                names = {name} if present else set()  # A folder can be entered without being readable.
            folder.logs.update(names, name.__eq__, None, first=self._first)
        else:
            folder.logs.close()

    def _walk(self, top: str, states: States, now: float) -> None:
        seen: dict[str, _Folder] = {}
        branches = {}
        with_links: list[Callable[[], None]] = []
        pending = [(top, states, self._first)] if top else []
        while pending and len(seen) < limits.LOG_FOLDERS:
            path, states, first = pending.pop()
            folder = self._folders.get(path)
            if folder is None or folder.states != states:
                if path != top and self._is_mount(path):
                    branches[path] = self._branches.get(path) or self._branch(path, states)
                    continue
                folder = _Folder(FolderLogs(path, self._table, self._reports), states, first)
            first = folder.first
            if self._visit(folder, now, with_links):
                seen[path] = folder
                pending += [(child, inside, first) for child, inside in folder.children.items()]
        for update in with_links:  # Last, so that a log goes by its own name rather than by a link's.
            update()
        if pending and not self._overflowed:
            self._reports.dropped("too_many_folders", top)
        self._overflowed = bool(pending)
        for path, folder in self._folders.items():
            if seen.get(path) is not folder:
                folder.logs.close()
                self._reports.clear(folder)
        for path in self._branches.keys() - branches.keys():
            self._branches[path].retired = True
        self._folders, self._branches = seen, branches
        self.covers_tree = not (self._pruned or pending or branches)

    def _visit(self, folder: _Folder, now: float, with_links: list[Callable[[], None]]) -> bool:
        """Bring a folder up to date, and say whether it exists."""
        path = self.touching = folder.logs.path
        try:
            if self._is_stale(folder, os.stat(path), now):
                wants = partial(self.pattern.wants, folder.states)
                update = partial(folder.logs.update, self._list(folder), wants, self._root(), first=folder.first)
                if folder.has_links:
                    with_links.append(update)
                else:
                    update()
                folder.first = False
                self._reports.clear(folder)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            self._reports.unreadable(folder, path, error)
            folder.listed_at = _NEVER
            self._has_failed = True
        return True

    def _is_stale(self, folder: _Folder, status: os.stat_result, now: float) -> bool:
        version = (status.st_ino, status.st_ctime_ns)
        relist_after = (
            _LOCAL_RELIST_SECONDS if folder.is_local and not self._table.has_left_logs_out else _RELIST_SECONDS
        )
        if version != folder.version:
            if folder.version is None or folder.version[0] != status.st_ino:
                folder.is_local = self._is_local(status.st_dev)
            folder.version, folder.changed_at = version, now
        elif now < folder.listed_at + relist_after and not folder.has_links and not folder.logs.unsettled:
            return False
        folder.listed_at = now if now - folder.changed_at >= _SETTLE_SECONDS else _NEVER
        return True

    def _is_local(self, device: int) -> bool:
        if self._local_devices is None:
            self._local_devices = local_devices()
        return device in self._local_devices

    def _list(self, folder: _Folder) -> set[str]:
        """Note the subfolders to search, and return the names of the files."""
        names = set()
        children = {}
        has_links = False
        with os.scandir(folder.logs.path) as entries:
            for entry in entries:
                link = entry.is_symlink()
                if link:
                    inside = self.pattern.enter(folder.states, entry.name, link=True)
                    has_links = has_links or bool(inside) or self.pattern.wants(folder.states, entry.name)
                    if not os.path.isdir(entry.path):
                        names.add(entry.name)
                    elif inside and is_within(os.path.realpath(entry.path), self._root()):
                        children[entry.path] = inside
                elif entry.is_dir(follow_symlinks=False):
                    if inside := self.pattern.enter(folder.states, entry.name, link=False):
                        children[entry.path] = inside
                    else:
                        self._pruned = True
                elif entry.is_file(follow_symlinks=False):
                    names.add(entry.name)
        folder.children, folder.has_links = children, has_links
        return names

    def _root(self) -> str:
        self._real_root = self._real_root or os.path.realpath(self.pattern.root)
        return self._real_root

    def _is_mount(self, path: str) -> bool:
        """Answered from the mount table, as even a stat of a mount point can hang."""
        if self._mounts is None:
            self._mounts = mount_points()
        return os.path.join(self._root(), path.removeprefix(self.pattern.root).lstrip("/")) in self._mounts

    def _branch(self, path: str, states: States) -> "Finder":
        finder = Finder(self.pattern, self._table, self._reports, self._branch_off, (path, states))
        self._branch_off(finder)
        return finder


def _mode(path: str) -> int:
    """0 if nothing is there. What cannot be examined passes for a file, and opening it reports the cause."""
    try:
        return os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
    except OSError:
        return stat.S_IFREG
