"""Times the searches of one mount, so that their cost stays small however large the tree."""

import logging
import time
from collections.abc import Callable, Sequence

from nccl_exporter.sources.logs.finder import Finder

log = logging.getLogger(__name__)

SEARCH_SECONDS = 0.5
_SLOWEST_SEARCH_SECONDS = 10.0
_TIMER_SHARE = 0.0003  # of a core, for searches that nothing prompted
_LARGEST_SHARE = 0.02
_WATCHED_FOLDERS = 8192  # Watches count against a limit that is shared with every process of the same user.


class Searcher:
    def __init__(self, finders: Sequence[Finder], wake: Callable[[], None]) -> None:
        self.finders = finders
        self._wake = wake
        self._current = finders[0]
        self._searched = float("-inf")
        self._cost = 0.0
        self._prompted = False
        self._watches: dict[Finder, Callable[[], None]] = {}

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
            for self._current in self.finders:
                self._current.search(now)
            # The first search opens every file, which says little about the next.
            self._cost = min(time.thread_time() - started, 2 * self._cost + 0.0001)
            for self._current in self.finders:
                self._watch(self._current)
        return self._searched + self._interval() - now

    def close(self) -> None:
        for finder in self.finders:
            finder.close()
        for stop in self._watches.values():
            stop()

    def _interval(self) -> float:
        wanted = 0.1 if self._prompted else min(max(self._cost / _TIMER_SHARE, SEARCH_SECONDS), _SLOWEST_SEARCH_SECONDS)
        return max(wanted, self._cost / _LARGEST_SHARE)

    def _prompt(self) -> None:
        if not self._prompted:
            self._prompted = True
            self._wake()

    def _watch(self, finder: Finder) -> None:
        if not finder.folders and finder in self._watches:
            self._watches.pop(finder)()
        elif finder.folders and finder not in self._watches:
            recursive = finder.covers_tree and finder.folders <= _WATCHED_FOLDERS
            self._watches[finder] = _watch_folder(finder.top, recursive, self._prompt)
            self._prompted = True  # Something may have appeared before the watch began.


def _watch_folder(path: str, recursive: bool, changed: Callable[[], None]) -> Callable[[], None]:
    """Call `changed` when a name comes or goes, and return the function that ends the watch."""
    from watchdog import events
    from watchdog.observers import Observer

    class Handler(events.FileSystemEventHandler):
        def dispatch(self, event: events.FileSystemEvent) -> None:
            changed()

    # Not writes: an event for each would cost far more than polling does.
    kinds: list[type[events.FileSystemEvent]] = [
        *(events.FileCreatedEvent, events.FileMovedEvent, events.FileDeletedEvent),
        *(events.DirCreatedEvent, events.DirMovedEvent, events.DirDeletedEvent),
    ]
    observer = Observer()
    try:
        observer.schedule(Handler(), path, recursive=recursive, event_filter=kinds)
        observer.start()
    except OSError as error:
        log.debug("no inotify for %r, so new logs are found by polling alone: %s", path, error)
    return observer.stop
