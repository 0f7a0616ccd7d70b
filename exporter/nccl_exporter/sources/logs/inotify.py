"""Hears at once of names that come and go, where the file system can tell."""

import logging
from collections.abc import Callable

log = logging.getLogger(__name__)

Watch = Callable[[str, bool, Callable[[], None]], Callable[[], None] | None]


def watch_folder(path: str, recursive: bool, changed: Callable[[], None]) -> Callable[[], None] | None:
    """Call `changed` when a name comes or goes, and return the function that ends the watch, if there is one."""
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
        observer.stop()
        return None
    return observer.stop
