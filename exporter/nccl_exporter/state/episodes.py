"""One spell of trouble in one log: from the first sign of it until training resumes or the job is started again."""

from collections.abc import Callable, Sequence
from itertools import islice

from msgspec import Struct

from nccl_exporter.blame.causes import APART_SECONDS, OUTLAST_SECONDS, TOGETHER_SECONDS
from nccl_exporter.events.logs import (
    Cause,
    Clock,
    Exit,
    Fault,
    LogEvent,
    Milestone,
    Progress,
    Role,
    Severity,
    Timeout,
    Trait,
)
from nccl_exporter.parsers.log_paths import Attempt

_MOST_NOISE = 16
_RUNS_ON_SECONDS = 20  # nccl2 waits 15 s between freeing a rank and ending it.


class Sighting(Struct, gc=False):
    """An event, with where and when it was seen."""

    event: LogEvent
    file: str
    order: int  # of arrival; means something within one file only
    time: float | None
    clock: Clock

    def seconds_after(self, other: "Sighting") -> float | None:
        if not self.clock or self.clock is not other.clock or self.time is None or other.time is None:
            return None
        return self.time - other.time

    def follows(self, other: "Sighting") -> bool:
        """False where the order is not known."""
        gap = self.seconds_after(other)
        if gap is not None and abs(gap) > TOGETHER_SECONDS:
            return gap > 0
        return self.file == other.file and self.order > other.order


class Episode:
    def __init__(self, first: Sighting, attempt: Attempt, previous: "Episode | None") -> None:
        self.attempt = attempt
        self.first = first
        self.last = first  # the latest that is dated, where any is
        self.severity = Severity.HINT
        self.faults: dict[tuple[str, Severity, int | None, int | None, tuple[int, ...]], Sighting] = {}
        self.exits: dict[tuple[int | None, int | None, int], Sighting] = {}
        self.stopped_pids: set[int] = set()
        self.unranked_errors = 0
        self.resumed = False  # training went on, or was started again
        self.next_run: Sighting | None = None  # the start of a later run in the same file
        self.may_be_prelude = False  # nothing of the job itself came before it
        # Errors that training seemed to survive. They count again if the job then dies for no other reason.
        seemed_survived = previous and previous.resumed and previous.severity is Severity.ERROR
        self.before = previous if previous and seemed_survived and not previous.next_run else None
        if previous:
            previous.before = None
        self._exited: set[int | None] = set()
        self._troubled: set[int] = set()
        self._latest_seq: int | None = None
        self._at_latest_seq: set[int | None] = set()
        self._longest_timeout_ms = 0
        self._steps_since: set[float] = set()
        self._is_being_aborted = False

    @property
    def size(self) -> int:
        return len(self.faults) + len(self.exits) + len(self.stopped_pids)

    def cut(self, keep: int) -> None:
        """What victims printed goes first."""
        causes_first = sorted(self.faults.items(), key=lambda each: _is_of_victim(each[1].event))
        kept = {key for key, _ in causes_first[:keep]}
        self.faults = {key: seen for key, seen in self.faults.items() if key in kept}
        self.exits = dict(islice(self.exits.items(), keep))
        self.stopped_pids = set(islice(self.stopped_pids, keep))
        self._exited, self._troubled = set(islice(self._exited, keep)), set(islice(self._troubled, keep))
        self._at_latest_seq = set(islice(self._at_latest_seq, keep))
        self.before = None

    def touch(self, sighting: Sighting, severity: Severity) -> None:
        if sighting.clock or not self.last.clock:
            self.last = sighting
        if severity > self.severity:
            self.severity = severity
        if self._steps_since:
            self._steps_since.clear()
        self.resumed, self.next_run = False, None

    def note_timeout(self, event: Timeout) -> None:
        who = event.group_rank if event.rank is None else event.rank
        if event.seq == self._latest_seq:
            self._at_latest_seq.add(who)
        else:
            self._latest_seq, self._at_latest_seq = event.seq, {who}
        if event.rank is not None:
            self._troubled.add(event.rank)
        if event.timeout_ms and event.timeout_ms > self._longest_timeout_ms:
            self._longest_timeout_ms = event.timeout_ms

    def note_fault(self, event: Fault) -> None:
        self._is_being_aborted |= event.trait is Trait.RUNS_ON
        if event.role is Role.ORIGIN and not event.reprint:
            if event.rank is None:
                self.unranked_errors += 1
            else:
                self._troubled.add(event.rank)

    def note_exit(self, event: Exit) -> None:
        self._exited.add(event.local_rank if event.rank is None else event.rank)

    def note_step(self, sighting: Sighting, mark: float, *, goes_back: bool) -> None:
        """`mark` tells one step from another. It takes two, as other ranks can finish the step in which one fails."""
        gap = sighting.seconds_after(self.last) or 0
        if goes_back or self.exits or gap > _RUNS_ON_SECONDS:
            self._is_being_aborted = False
        if not self.resumed and gap >= -1 and not self._is_being_aborted:
            self._steps_since.add(mark)
            self.resumed = len(self._steps_since) >= 2

    def is_start_up_noise(self) -> bool:
        """Optional imports and first tries to connect fail loudly. If the ranks then connect, that was harmless."""
        causes = Cause.APPLICATION_ERROR, Cause.RENDEZVOUS_FAILURE, Cause.UNKNOWN
        return (
            self.severity is Severity.ERROR
            and len(self.faults) < _MOST_NOISE
            and all(
                isinstance(seen.event, Fault) and seen.event.rank is None and seen.event.cause in causes
                for seen in self.faults.values()
            )
        )

    def is_prelude_to(self, event: LogEvent) -> bool:
        """Whether the event shows that the errors so far were a prolog's or a set-up script's, and not the job's."""
        if self._at_latest_seq:  # A rank has timed out, so the job has begun.
            return False
        if 0 < len(self.exits) < _MOST_NOISE:
            # srun reports each step of a script, and a step that fails in silence need not be the job.
            is_bare = not self.faults and all(key[:2] == (None, None) and 0 < key[2] < 128 for key in self.exits)
            return is_bare and isinstance(event, Milestone | Progress)
        if len(self.faults) >= _MOST_NOISE:
            return False
        seen = (each.event for each in self.faults.values())
        faults = [each for each in seen if isinstance(each, Fault) and each.cause is not Cause.UNKNOWN]
        is_unmarked = all(each.rank is None and each.local_rank is None and not each.labelled for each in faults)
        if not faults or not is_unmarked or self.severity is not Severity.ERROR:
            return False
        if any(each.cause is not Cause.APPLICATION_ERROR for each in faults):
            return False
        if isinstance(event, Timeout) and (event.seq or 0) > 1:
            return all(each.trait is Trait.FAILED_IMPORT for each in faults)
        return event.labelled or (event.rank is not None and isinstance(event, Fault) and event.role is Role.ORIGIN)

    def has_fallback(self) -> bool:
        return self._is_only(lambda error: error.trait is Trait.HAS_FALLBACK)

    def was_caught(self) -> bool:
        """Whether the program caught each of its errors."""
        return self._is_only(lambda error: error.trait is Trait.LOGGED or error.cause is Cause.UNKNOWN)

    def was_stepped_past(self) -> bool:
        """Whether its exceptions were caught, and a step followed. That is survival only if nothing else follows."""
        errors = (seen.event for seen in self.faults.values())
        is_logged = any(isinstance(each, Fault) and each.trait is Trait.LOGGED for each in errors)
        return bool(self._steps_since) and is_logged and self.was_caught()

    def _is_only(self, is_mild: Callable[[Fault], bool]) -> bool:
        errors = (seen.event for (_, severity, *_), seen in self.faults.items() if severity)
        is_mild_so_far = self.severity < Severity.FATAL and not self.stopped_pids
        return is_mild_so_far and all(isinstance(each, Fault) and is_mild(each) for each in errors)

    def is_long_before(self, sighting: Sighting) -> bool:
        gap = sighting.seconds_after(self.last)
        if gap is None or gap < APART_SECONDS:
            return False
        waited_ms = sighting.event.timeout_ms if isinstance(sighting.event, Timeout) else None
        return gap > APART_SECONDS + 2 * max(self._longest_timeout_ms, waited_ms or 0) / 1000

    def is_ended_by(self, sighting: Sighting) -> bool:
        """Whether this sign of trouble opens a new episode."""
        event = sighting.event
        if event.reprint:
            return False
        if self.resumed:
            return self.severity < Severity.FATAL or not self._is_continued_by(sighting)
        # torchrun restarts in silence, but the dead print nothing.
        if event.rank in self._exited and event.rank in self._troubled and _is_first_hand(event):
            return True
        return sighting.time != self.last.time and self.is_long_before(sighting)

    def _is_continued_by(self, sighting: Sighting) -> bool:
        """Logs of several ranks, joined end to end, put each one's start and steps after another's failure."""
        gap = sighting.seconds_after(self.last)
        event = sighting.event
        if gap is not None and sighting.clock is not Clock.OBSERVED:
            return gap <= TOGETHER_SECONDS
        if isinstance(event, Timeout):
            who = event.group_rank if event.rank is None else event.rank
            return bool(self._at_latest_seq) and event.seq == self._latest_seq and who not in self._at_latest_seq
        return isinstance(event, Exit) and not self.exits


def latest_of(episodes: Sequence[Episode]) -> list[Episode]:
    """Of each file's last episode, those that belong to the latest failure."""
    alive = [episode for episode in episodes if episode.severity is Severity.FATAL or not episode.resumed]
    newest: dict[str, int] = {}
    latest: dict[Clock, Episode] = {}
    for episode in alive:
        if episode.severity > Severity.HINT:
            launcher = episode.attempt.launcher
            newest[launcher] = max(episode.attempt.number, newest.get(launcher, 0))
            if (episode.last.seconds_after(latest.setdefault(episode.last.clock, episode).last) or 0) > 0:
                latest[episode.last.clock] = episode

    def is_superseded(episode: Episode) -> bool:
        rival = latest.get(episode.last.clock, episode)
        restarted = episode.resumed and (rival.first.seconds_after(episode.last) or 0) > OUTLAST_SECONDS
        retried = episode.attempt.number < newest.get(episode.attempt.launcher, 0)
        return restarted or retried or episode.is_long_before(rival.last)

    return [episode for episode in alive if not is_superseded(episode)]


def _is_of_victim(event: LogEvent) -> bool:
    return isinstance(event, Fault) and event.role is Role.VICTIM


def _is_first_hand(event: LogEvent) -> bool:
    return isinstance(event, Timeout) or (isinstance(event, Fault) and event.cause is not Cause.TERMINATED)
