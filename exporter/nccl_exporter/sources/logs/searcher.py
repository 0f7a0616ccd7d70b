"""Times the searches of one mount, so that their cost stays small however large the tree."""

import time
from collections.abc import Callable, Sequence

from nccl_exporter.sources.logs.finder import Finder
from nccl_exporter.sources.logs.inotify import Watch

_FASTEST_SEARCH_SECONDS = 0.5
_SLOWEST_SEARCH_SECONDS = 15.0
_TIMER_SHARE = 0.00015  # of a core, for searches that nothing prompted
_LARGEST_SHARE = 0.02
_WATCHED_FOLDERS = 8192  # Watches count against a limit that is shared with every process of the same user.


class Searcher:
    def __init__(self, finders: Sequence[Finder], wake: Callable[[], None], watch: Watch) -> None:
        self._watch = watch
        self.finders = finders
        self._wake = wake
        self._current = finders[0]
        self._searched = float("-inf")
        self._cost = 0.0
        self._prompted = False
        self._watches: dict[Finder, tuple[object, Callable[[], None]]] = {}

    @property
    def touching(self) -> str:
        return self._current.touching

    @property
    def idle(self) -> bool:
        return all(finder.retired for finder in self.finders)

    def step(self, now: float) -> float:
        if now >= self._searched + self._interval():
            self._prompted, self._searched = False, now
            started = time.thread_time()
            for finder in self.finders:
                self._current = finder
                finder.search(now)
            # The first search opens every file, which says little about the next.
            self._cost = min(time.thread_time() - started, 2 * self._cost + 0.0001)
            for finder in self.finders:
                self._current = finder
                self._update_watch(finder)
        return self._searched + self._interval() - now

    def close(self) -> None:
        for finder in self.finders:
            finder.close()
        for _, stop in self._watches.values():
            stop()

    def _interval(self) -> float:
        timer = min(max(self._cost / _TIMER_SHARE, _FASTEST_SEARCH_SECONDS), _SLOWEST_SEARCH_SECONDS)
        return max(0.1 if self._prompted else timer, self._cost / _LARGEST_SHARE)

    def _prompt(self) -> None:
        if not self._prompted:
            self._prompted = True
            self._wake()

    def _update_watch(self, finder: Finder) -> None:
        wanted = (finder.top_inode, finder.covers_tree and finder.folders <= _WATCHED_FOLDERS)
        if finder in self._watches and self._watches[finder][0] != wanted:
            self._watches.pop(finder)[1]()
        if finder.top_inode is not None and finder not in self._watches:
            self._watches[finder] = wanted, self._watch(finder.top, wanted[1], self._prompt)
            self._prompted = True  # Something may have appeared before the watch began.
