"""One spell of trouble in one log: from the first sign of it until training resumes or the job is started again."""

from msgspec import Struct

from nccl_exporter.events.logs import Cause, Clock, Exit, Fault, LogEvent, Severity, Timeout

_APART_SECONDS = 3 * 3600
_TOGETHER_SECONDS = 5


class Sighting(Struct, gc=False):
    """An event, with where and when it was seen."""

    event: LogEvent
    file: str
    order: int  # of arrival; means something within one file only
    time: float | None
    clock: Clock

    def seconds_after(self, other: "Sighting") -> float | None:
        if self.clock is Clock.NONE or self.clock != other.clock or self.time is None or other.time is None:
            return None
        return self.time - other.time

    def follows(self, other: "Sighting") -> bool:
        """False where the order is not known."""
        gap = self.seconds_after(other)
        if gap is not None and abs(gap) > _TOGETHER_SECONDS:
            return gap > 0
        return self.file == other.file and self.order > other.order


class Episode:
    def __init__(self, first: Sighting, before: "Episode | None") -> None:
        self.first = first
        self.last = first  # the latest that is dated, where any is
        self.faults: dict[tuple[str, Severity, int | None, int | None, tuple[int, ...]], Sighting] = {}
        self.exits: dict[tuple[int | None, int | None, int], Sighting] = {}
        self.stopped_pids: set[int] = set()
        self.unranked_errors = 0
        self.severity = Severity.HINT
        self.timed_out: dict[int | None, set[int | None]] = {}  # the latest sequence number, and the ranks at it
        self.troubled: set[int] = set()
        self.longest_timeout_ms = 0
        self.resumed = False  # training went on, or was started again
        self.steps_since: set[float] = set()
        # Errors that training seemed to survive. They count again if the launcher reports a death and no reason.
        self.before = before
        if before:
            before.before = None

    def __len__(self) -> int:
        return len(self.faults) + len(self.exits)

    def touch(self, sighting: Sighting, severity: Severity) -> None:
        if sighting.clock is not Clock.NONE or self.last.clock is Clock.NONE:
            self.last = sighting
        if severity > self.severity:
            self.severity = severity
        if self.steps_since:
            self.steps_since.clear()
        self.resumed = False

    def is_long_before(self, sighting: Sighting) -> bool:
        gap = sighting.seconds_after(self.last)
        event = sighting.event
        waited_ms = max(self.longest_timeout_ms, event.timeout_ms or 0 if isinstance(event, Timeout) else 0)
        return gap is not None and gap > _APART_SECONDS + waited_ms / 500

    def is_ended_by(self, sighting: Sighting) -> bool:
        """Whether this sign of trouble opens a new episode."""
        event = sighting.event
        if event.reprint:
            return False
        if self.resumed:
            return self.severity < Severity.FATAL or not self._is_continued_by(sighting)
        # torchrun restarts in silence, but the dead print nothing.
        if self.exits and event.rank in self.troubled and self._has_exited(event):
            return True
        return sighting.clock is not Clock.NONE and self.is_long_before(sighting)

    def _is_continued_by(self, sighting: Sighting) -> bool:
        """Logs of several ranks, joined end to end, put each one's start and steps after another's failure."""
        gap = sighting.seconds_after(self.last)
        event = sighting.event
        if gap is not None and sighting.clock is not Clock.OBSERVED:
            return gap <= _TOGETHER_SECONDS
        if isinstance(event, Timeout):
            ranks = self.timed_out.get(event.seq)
            return ranks is not None and (event.group_rank if event.rank is None else event.rank) not in ranks
        return isinstance(event, Exit) and not self.exits

    def _has_exited(self, event: LogEvent) -> bool:
        if not isinstance(event, Timeout) and not (isinstance(event, Fault) and event.cause is not Cause.TERMINATED):
            return False
        return any(event.rank == (local if rank is None else rank) for rank, local, _ in list(self.exits)[:64])
