"""The shape of a source."""

import threading
from typing import Protocol

from nccl_exporter.events.base import Emit


class Source(Protocol):
    name: str

    def run(self, emit: Emit, stop: threading.Event) -> None:
        """Watch until `stop` is set, and emit `CollectorHealth` at least every 15 s.

        `emit` may be called from any thread, and blocks while the queue is full. If `run` raises, the
        daemon marks the collector down and calls it again after a pause.
        """
