"""Runs a GPU source in a thread, feeding the real state."""

import threading
import time

from lab.servers import wait_until
from nccl_exporter.events.base import CollectorHealth, Dropped, Instant
from nccl_exporter.outputs.metrics.gpus import samples
from nccl_exporter.state.gpus import GpuState


def series(view, name, **wanted):
    """The labels and value of each exported sample of one metric."""
    found = [(dict(zip(m.labels, labels, strict=True)), value) for m, labels, value in samples(view) if m.name == name]
    return [(labels, value) for labels, value in found if value is not None and wanted.items() <= labels.items()]


def value(view, name, **wanted):
    found = series(view, name, **wanted)
    assert len(found) <= 1, found
    return found[0][1] if found else None


class Running:
    def __init__(self, source):
        self.health = None
        self.dropped = []
        self._state = GpuState()
        self.view = self._state.view()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=source.run, args=(self._take, self._stop), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join(20)
        assert not self._thread.is_alive()

    def _take(self, event):
        if isinstance(event, CollectorHealth):
            self.health = event
        elif isinstance(event, Dropped):
            self.dropped.append(event)
        else:
            self._state.apply(event, Instant(time.monotonic(), time.time()))
            self.view = self._state.view()

    def wait_for(self, name, expected, **labels):
        wait_until(
            lambda: value(self.view, name, **labels) == expected,
            lambda: f"{name} {labels} = {expected}: {series(self.view, name)} {self.health}",
            interval=0.02,
        )

    def wait_for_health(self, up, detail=""):
        wait_until(
            lambda: self.health and self.health.up == up and detail in self.health.detail,
            lambda: f"up={up} {detail}: {self.health}",
            interval=0.02,
        )
