"""The one thread that owns the state: events in, snapshots and incident records out."""

import time
from collections.abc import Callable

from nccl_exporter.config import trusted_log_folders
from nccl_exporter.daemon.inbox import Inbox
from nccl_exporter.daemon.journal import Journal, incident_log, log
from nccl_exporter.daemon.sources import Sources
from nccl_exporter.events.base import CollectorHealth, Dropped, Event, Instant
from nccl_exporter.live.assessor import Assessor
from nccl_exporter.live.threshold import StallPolicy
from nccl_exporter.outputs.incidents import incident_line
from nccl_exporter.settings import Settings
from nccl_exporter.state.node import NodeState

_TICK = 1.0
_FIRST_LOOK = 0.25
_LEAST_GAP = 0.1
_JUDGING_SHARE = 0.01  # of a core, for snapshots between ticks


def _now() -> Instant:
    return Instant(time.monotonic(), time.time())


class StateLoop:
    def __init__(self, settings: Settings) -> None:
        self._state = NodeState(
            settings.node,
            _now(),
            collectors=sorted(settings.collectors),
            retention=settings.retention,
            trusted_folders=trusted_log_folders(settings.logs),
        )
        policy = StallPolicy(settings.stall_after, settings.stall_max)
        self._assessor = Assessor(self._state, policy, native_stacks=settings.native_stacks)
        self._sources = Sources(settings)
        self._inbox = Inbox()
        self._journal = Journal()
        self.snapshot = self._assessor.assess(_now()).snapshot

    def run(self, until: Callable[[], bool]) -> None:
        self._sources.start(self._inbox.put)
        try:
            self._apply(self._inbox.take(_FIRST_LOOK, until_half_full=True))
            while not until():
                started = time.thread_time()
                self._publish()
                self._gather(gap=min(max((time.thread_time() - started) / _JUDGING_SHARE, _LEAST_GAP), _TICK))
        finally:
            self._inbox.close()
            self._sources.stop()

    def _gather(self, gap: float) -> None:
        """News is published at once, but a flood of it only every `gap` seconds."""
        self._apply(self._inbox.take(_TICK))
        while (left := self.snapshot.at.mono + gap - time.monotonic()) > 0:
            self._apply(self._inbox.take(left, until_half_full=True))

    def _apply(self, events: list[Event]) -> None:
        now = _now()
        for event in [*events, *self._state.take_refusals()]:
            try:
                self._state.apply(event, now)
            except Exception as error:
                # What one job wrote must not cost the others their monitor.
                log.debug("cannot apply %s", type(event).__name__, exc_info=True)
                event = Dropped("state", "internal_error", detail=f"{type(event).__name__}: {error!r}")
                self._state.apply(event, now)
            if isinstance(event, CollectorHealth):
                self._journal.health(event)
            elif isinstance(event, Dropped):
                self._journal.dropped(event)

    def _publish(self) -> None:
        now = _now()
        self._state.expire(now)
        self.snapshot, incidents, errors = self._assessor.assess(now)
        self._apply(list(errors))
        self._sources.steer(self.snapshot)
        for collector in self.snapshot.health.collectors:
            # One that has gone silent cannot say so itself.
            self._journal.health(CollectorHealth(collector.name, collector.up, collector.detail, collector.expected))
        for incident in incidents:
            incident_log.warning("%s", incident_line(incident, self.snapshot.node))
