"""The one thread that owns the state: events in, snapshots and incident records out."""

import threading
import time
from collections.abc import Callable

from nccl_exporter.config import trusted_log_folders
from nccl_exporter.daemon.inbox import Inbox
from nccl_exporter.daemon.journal import Journal, incident_log, log
from nccl_exporter.daemon.pacing import Pacing
from nccl_exporter.daemon.sources import Sources
from nccl_exporter.events.base import CollectorHealth, Dropped, Event, Instant
from nccl_exporter.events.files import LogRead
from nccl_exporter.live.assessor import Assessor
from nccl_exporter.live.calm import Calm, is_routine
from nccl_exporter.live.snapshot import Snapshot
from nccl_exporter.live.threshold import StallPolicy
from nccl_exporter.outputs.incidents import incident_line
from nccl_exporter.settings import Settings
from nccl_exporter.state.node import NodeState

_FIRST_LOOK = 0.25
_READER_WAITS = 0.1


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
        self._pacing = Pacing()
        self._published = threading.Event()
        self.snapshot = self._assessor.assess(_now()).snapshot
        self._calm = Calm(self._state, self.snapshot)

    def fresh_snapshot(self) -> Snapshot:
        """For one other thread. A calm node is judged seldom, so this asks for it, and waits a moment at most."""
        self._published.clear()
        if self._inbox.has_more_than_readings:
            self._pacing.note_figures()
        if self._pacing.ask(time.monotonic()):
            self._inbox.wake()
            self._published.wait(_READER_WAITS)
        return self.snapshot

    def run(self, until: Callable[[], bool], *, judges_every_tick: bool = False) -> None:
        self._sources.start(self._inbox.put)
        pacing = self._pacing
        try:
            self._apply(self._inbox.take(_FIRST_LOOK, until_half_full=True))
            pacing.note_news()
            while not until():
                if pacing.is_due(time.monotonic(), lambda now: not judges_every_tick and self._calm.holds(now)):
                    self._publish()
                self._apply(self._inbox.take(pacing.pause(time.monotonic()), until_half_full=pacing.is_called_for))
        finally:
            self._inbox.close()
            self._sources.stop()

    def _apply(self, events: list[Event]) -> None:
        now = _now()
        for event in [*events, *self._state.take_refusals()]:
            if not is_routine(event):
                self._pacing.note_news()
            elif type(event) is LogRead:
                self._pacing.note_figures()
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
        now, cpu_before = _now(), time.thread_time()
        self._state.expire(now)
        self.snapshot, incidents, errors = self._assessor.assess(now)
        self._calm = Calm(self._state, self.snapshot)
        self._apply(list(errors))
        self._pacing.note_judged(now.mono, time.thread_time() - cpu_before)
        self._published.set()
        self._sources.steer(self.snapshot, self._calm.quiet_after)
        for collector in self.snapshot.health.collectors:
            # One that has gone silent cannot say so itself.
            self._journal.health(CollectorHealth(collector.name, collector.up, collector.detail, collector.expected))
        for incident in incidents:
            incident_log.warning("%s", incident_line(incident, self.snapshot.node))
