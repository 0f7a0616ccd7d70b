"""The probe's thread: when it looks, samples and publishes. Three errors in a row stop it for good."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .hooks import Hooks
from .host import OWN_THREADS
from .own_time import GOLDEN
from .pristine import allocate_lock, get_ident, monotonic, sleep, start_new_thread, time
from .probe import TICK, Probe
from .publisher import Publisher
from .sampler import Sampler
from .settings import Settings
from .wire import clean

PUBLISH_EVERY = 0.8
LONGEST_REST = 1.75 * TICK
# How long gloo's completions are watched before its entries are sampled.
BURST = 0.25


class Loop:
    def __init__(self, c10d: Any, settings: Settings, main_thread: int, hooks: Hooks) -> None:
        self.publisher = Publisher()
        self.probe = Probe(c10d, settings, main_thread, hooks)
        self._sampler = Sampler(self.probe.pace, self.probe.bookkeeper)
        # Held while the thread is inside torch, where a shutdown of the interpreter could abort the process.
        self.lock = allocate_lock()
        self._stopped = False
        self._published = 0.0
        self._next_look: float | None = None

    def run(self) -> None:
        OWN_THREADS.clear()  # A fork leaves its parent's.
        OWN_THREADS.add(get_ident())
        with suppress(RuntimeError):  # The job may have used up its threads.
            start_new_thread(self._sampler.run, ())
        phase, failures = 0.0, 0
        while not self._stopped:
            # Uneven ticks, so that samples do not fall into step with the training loop.
            phase = (phase + GOLDEN) % 1
            sleep(self._rest(TICK * (0.75 + phase / 2)))
            try:
                self._turn()
                failures = 0
            except Exception as error:
                # A look can fall in the middle of a group's creation or destruction.
                failures += 1
                if failures == 3:
                    self._give_up(clean(f"{type(error).__name__}: {error}"))

    def _rest(self, usual: float) -> float:
        """The usual rest, unless the probe wants its next look at about that time or sooner."""
        left = (self._next_look or float("inf")) - monotonic()
        return left if 0 < left < LONGEST_REST else usual

    def _turn(self) -> None:
        period = self.probe.sampling_period(monotonic())
        # By the wall clock, so that all ranks pause together.
        until_sample = -time() % period if period else float("inf")
        sample_is_due = until_sample < LONGEST_REST + BURST
        if sample_is_due:
            sleep(max(0, until_sample - BURST))
        with self.lock:
            if self._stopped:
                return
            if sample_is_due:
                self.probe.sample(monotonic(), min(until_sample, BURST))
            self.probe.tick(monotonic())
            now = monotonic()
            self._next_look = self.probe.next_look(now)
            if "rank" in self.probe.record and now - self._published >= PUBLISH_EVERY:
                self.publisher.open()
                self.publisher.write(self.probe.describe(now), self.probe.pace.encoded)
                self._published = now

    def _give_up(self, reason: str) -> None:
        self._stopped = self._sampler.stopped = True
        record = self.probe.record_of_failure(reason, monotonic())
        self.publisher.open()
        self.publisher.unlink()
        self.publisher.write(record)
        # The daemon finds the record by this thread's name, so the thread stays, and never wakes.
        parked = allocate_lock()
        parked.acquire()
        parked.acquire()

    def finish(self) -> None:
        """In the main thread, at exit."""
        was_running, self._stopped = not self._stopped, True
        self._sampler.stopped = True
        try:
            self._sampler.lock.acquire(timeout=2)
            if self.lock.acquire(timeout=2) and was_running and "rank" in self.probe.record:
                self.publisher.write(self.probe.last_words(monotonic()))
        finally:
            self.publisher.unlink()
