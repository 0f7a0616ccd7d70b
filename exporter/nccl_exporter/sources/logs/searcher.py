"""Times the searches of one mount, so that their cost stays small however large the tree."""

import time
from collections.abc import Callable, Sequence

from nccl_exporter.sources.logs.finder import Finder
from nccl_exporter.sources.logs.inotify import Watch

_FASTEST_SEARCH_SECONDS = 0.5
_SLOWEST_SEARCH_SECONDS = 15.0
_TIMER_SHARE = 0.00015  # of a core, for searches that nothing prompted
_WATCHED_SLOWER = 4  # times, where inotify hears all but a change above the tree, such as a new mount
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
        self._watches: dict[Finder, tuple[tuple[int | None, bool], Callable[[], None] | None]] = {}
        self._hears_all = False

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
            self._hears_all = all(map(self._hears_all_of, self.finders))
        return self._searched + self._interval() - now

    def close(self) -> None:
        for finder in self.finders:
            finder.close()
            self._end_watch(finder)

    def _interval(self) -> float:
        timer = min(max(self._cost / _TIMER_SHARE, _FASTEST_SEARCH_SECONDS), _SLOWEST_SEARCH_SECONDS)
        if self._hears_all:
            timer *= _WATCHED_SLOWER
        return max(0.1 if self._prompted else timer, self._cost / _LARGEST_SHARE)

    def _prompt(self) -> None:
        if not self._prompted:
            self._prompted = True
            self._wake()

    def _update_watch(self, finder: Finder) -> None:
        wanted = (finder.top_inode, finder.covers_tree and finder.folders <= _WATCHED_FOLDERS)
        if finder in self._watches and self._watches[finder][0] != wanted:
            self._end_watch(finder)
        if finder.top_inode is not None and finder not in self._watches:
            self._watches[finder] = wanted, self._watch(finder.top, wanted[1], self._prompt)
            self._prompted = True  # Something may have appeared before the watch began.

    def _end_watch(self, finder: Finder) -> None:
        if finder in self._watches and (stop := self._watches.pop(finder)[1]):
            stop()

    def _hears_all_of(self, finder: Finder) -> bool:
        if finder not in self._watches:
            return False
        (_, is_recursive), stop = self._watches[finder]
        return is_recursive and stop is not None and finder.needs_no_timer
