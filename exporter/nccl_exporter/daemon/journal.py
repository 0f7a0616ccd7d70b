"""The daemon's own log. A lasting condition is said once, and a log that nobody reads holds nothing up."""

import logging
import logging.handlers
import queue
import sys
import time
from contextlib import suppress

from nccl_exporter.events.base import CollectorHealth, Dropped
from nccl_exporter.text import printable

log = logging.getLogger("nccl_exporter")
incident_log = logging.getLogger("nccl_exporter.incidents")

_MESSAGES_PER_REASON = 20


class _Formatter(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def format(self, record: logging.LogRecord) -> str:
        # An incident is a line of JSON with nothing in front, so that `jq` can read it.
        return record.getMessage() if record.name == incident_log.name else super().format(record)


class _DroppingHandler(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            super().enqueue(record)


def start_logging(level: str) -> "queue.Queue[logging.LogRecord]":
    """Returns the queue of what is not yet written."""
    waiting: queue.Queue[logging.LogRecord] = queue.Queue(1000)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    logging.raiseExceptions = False
    logging.getLogger().addHandler(_DroppingHandler(waiting))
    log.setLevel(level.upper())
    incident_log.setLevel(logging.WARNING)
    logging.handlers.QueueListener(waiting, handler).start()
    return waiting


class Journal:
    def __init__(self) -> None:
        self._health: dict[str, CollectorHealth] = {}
        self._said: dict[tuple[str, str], set[str]] = {}

    def health(self, health: CollectorHealth) -> None:
        before, self._health[health.collector] = self._health.get(health.collector), health
        if health == before:
            return
        detail = f": {printable(health.detail, 400)}" if health.detail else ""
        if health.up:
            log.log(logging.INFO if before else logging.DEBUG, "collector %s is up%s", health.collector, detail)
        elif health.expected:
            log.warning("collector %s is down%s", health.collector, detail)
        else:
            log.info("collector %s has nothing to read%s", health.collector, detail)

    def dropped(self, dropped: Dropped) -> None:
        said = self._said.setdefault((dropped.collector, dropped.reason), set())
        if dropped.detail not in said and len(said) < _MESSAGES_PER_REASON:
            said.add(dropped.detail)
            last = "; more of this kind are only counted" if len(said) == _MESSAGES_PER_REASON else ""
            log.warning(
                "%s: ignored (%s): %s%s", dropped.collector, dropped.reason, printable(dropped.detail, 400), last
            )
