"""The probe's second thread, which follows the rank's pace. If it fails, hangs are still seen."""

from __future__ import annotations

from .host import OWN_THREADS
from .naming import name_thread
from .pace import Pace
from .pristine import allocate_lock, get_ident, monotonic, sleep, time
from .wire import clean


class Sampler:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self.lock = allocate_lock()  # as the loop's
        self.stopped = False

    def run(self) -> None:
        name_thread("nccl_pace")
        OWN_THREADS.add(get_ident())
        due, failures = 0.0, 0
        try:
            while failures < 3:
                sleep(max(due - monotonic(), 0.001))
                with self.lock:
                    if self.stopped:
                        return
                    try:
                        now = monotonic()
                        self._pace.wall_ahead = time() - now
                        due, failures = self._pace.look(now), 0
                    except Exception as error:
                        # A look can fall in the middle of a group's creation or destruction.
                        due, failures = now + 1, failures + 1
                        reason = f"{type(error).__name__}: {error}"
            self._pace.encoded, self._pace.failure = "null", clean(f"its pace is not measured, after {reason}")
        finally:
            OWN_THREADS.discard(get_ident())
