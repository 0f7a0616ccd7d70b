"""The shape of a source, and the heartbeat that all of them share.

A heartbeat has no thread or timer of its own. It beats only when its source reports, from the thread that does
the work, so a source that is stuck on a mount or in a driver goes silent, and the state marks it down.
"""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple

from nccl_exporter.events.base import CollectorHealth, Emit, Event
from nccl_exporter.events.ranks import StackRequest

TICK = 1.0
HEARTBEAT_SECONDS = 4.0
LONGEST_PAUSE = 15.0  # half the silence at which a source is marked down


def next_tick(now: float) -> float:
    """Ranks are looked at on these, and judged just after, so that no look waits in the queue."""
    return (now // TICK + 1) * TICK


class Focus(NamedTuple):
    """Where costly looks are needed now."""

    quiet_ranks: Mapping[str, int | None]  # with the thread that trains, where that is not the main one
    gpu_pids: Collection[int]
    stack_requests: Sequence[StackRequest]
    calm_for: float = 0  # For this long after a rank's last progress, no look at it could change a judgement.


class Source:
    name: ClassVar[str]
    has_cleanup: ClassVar[bool] = False  # whether the daemon's exit waits for `run` to return

    def run(self, emit: Emit, stop: threading.Event) -> None:
        """Watch until `stop` is set, by `poll` or through a `Heartbeat`.

        `emit` may be called from any thread, and blocks while the queue is full. If `run` raises, the
        daemon marks the collector down and calls it again after a pause.
        """
        raise NotImplementedError

    def steer(self, focus: Focus) -> None:
        """Called from the state's thread after each snapshot, so it must not block."""


class Heartbeat:
    """An `Emit` that may be told of health however often: it sends a change at once, and a repeat when one is due."""

    def __init__(self, emit: Emit, clock: Callable[[], float] = time.monotonic) -> None:
        self._emit, self._clock = emit, clock
        self._sent: CollectorHealth | None = None
        self._due = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, CollectorHealth):
            now = self._clock()
            if event == self._sent and now < self._due:
                return
            self._sent, self._due = event, now + HEARTBEAT_SECONDS
        self._emit(event)


def poll(one_pass: Callable[[Emit], float], emit: Emit, stop: threading.Event) -> None:
    """Make passes until `stop` is set. A pass emits what it finds and its health, and returns the pause to the next."""
    heartbeat = Heartbeat(emit)
    while not stop.wait(min(one_pass(heartbeat), LONGEST_PAUSE)):
        pass
