"""A thread for work that a mount can block for ever."""

import logging
import threading
import time
from typing import Protocol

from nccl_exporter.text import printable

log = logging.getLogger(__name__)

HUNG_SECONDS = 5.0
_PAUSE_AFTER_FAILURE_SECONDS = 5.0


class Work(Protocol):
    @property
    def touching(self) -> str:
        """The path that the work is busy with."""

    def step(self, now: float) -> float:
        """Do what is due, and return the seconds until more is."""

    def close(self) -> None: ...


class WorkerThread:
    def __init__(self) -> None:
        # A lock that `wake` releases: waiting on one costs much less than waiting on an Event.
        self._bell = threading.Lock()
        self._stopped = False
        self._step_started: float | None = None
        self._last_seen: tuple[float | None, str] = (None, "")
        self._last_moved = 0.0
        self._failure: str | None = None

    def start(self, work: Work) -> None:
        self._work = work
        self._thread = threading.Thread(target=self._run, name="logs", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        try:
            self._bell.release()
        except RuntimeError:
            return  # Already rung.

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def join(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def problem(self, now: float) -> str | None:
        """Call this regularly: a thread has hung when it is seen at the same spot for long enough."""
        spot = (self._step_started, self._work.touching)
        if spot != self._last_seen or spot[0] is None:
            self._last_seen, self._last_moved = spot, now
        elif now - self._last_moved >= HUNG_SECONDS:
            return f"{printable(spot[1], 300)} does not answer; its mount may be hung"
        return self._failure

    def _run(self) -> None:
        while not self._stopped:
            self._step_started = now = time.monotonic()
            try:
                due = now + self._work.step(now)
                self._failure = None
            except Exception as error:
                if self._failure is None:
                    log.exception("following logs failed")
                self._failure = printable(f"following {self._work.touching} failed: {error!r}", 300)
                due = now + _PAUSE_AFTER_FAILURE_SECONDS
            self._step_started = None
            if (delay := due - time.monotonic()) > 0:
                self._bell.acquire(timeout=delay)
        self._work.close()
