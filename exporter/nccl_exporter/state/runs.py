"""Follows each of a job's logs through its runs: the steps, the starts and ends, and the episodes of trouble."""

from collections.abc import Set

from msgspec.structs import replace

from nccl_exporter.blame.causes import OUTLAST_SECONDS
from nccl_exporter.events.logs import Cause, Exit, Fault, Milestone, Progress, Role, Severity, Stage, Trait
from nccl_exporter.limits import RANKS_PER_JOB
from nccl_exporter.parsers.log_paths import Attempt
from nccl_exporter.state.bars import Bars
from nccl_exporter.state.episodes import Episode, Sighting, latest_of
from nccl_exporter.state.logged_ranks import LoggedRanks
from nccl_exporter.state.routine_errors import RoutineErrors

_ROOM_FOR_CAUSES = 1024  # kept free of what victims print
_TEARDOWN = (Cause.RENDEZVOUS_FAILURE, Cause.NETWORK_ERROR, Cause.NCCL_ERROR, Cause.TERMINATED)


class LogFile:
    __slots__ = (
        "attempt",
        "bars",
        "episode",
        "finished",
        "has_begun",
        "is_shut_down",
        "last_run",
        "launcher",
        "routine",
        "step",
    )

    def __init__(self, name: str) -> None:
        self.attempt = Attempt.of(name)
        self.launcher = self.attempt.launcher
        self.episode: Episode | None = None
        self.step: int | None = None
        self.bars = Bars()
        self.routine: RoutineErrors | None = None
        self.finished = False
        self.is_shut_down = False  # a server that was well was asked to stop
        self.has_begun = False  # it has shown a step, or a sign that the job has started
        self.last_run: Sighting | None = None  # where it starts, if another ended before it


class Runs:
    def __init__(self, ranks: LoggedRanks) -> None:
        self._ranks = ranks
        self.files: dict[str, LogFile] = {}
        self.last_step: int | None = None
        self.last_progress: Progress | None = None
        self.last_failure_at: float | None = None
        self.terminated_at: float | None = None
        self.dropped = 0
        self._last_advance: Sighting | None = None
        self._kept = 0
        self._retired = 0  # the size of earlier episodes, to which timeouts and counters may still refer

    @property
    def size(self) -> int:
        return self._kept + self._retired

    def cut(self, keep: int, referred_to: Set[Episode | None]) -> None:
        """The present episodes share `keep` details, and the earlier ones that are `referred_to` keep none."""
        current = {log.episode for log in self.files.values() if log.episode}
        for episode in current:
            episode.cut(max(keep // len(current), 1))
        for earlier in referred_to - current:
            if earlier:
                earlier.cut(0)
        self._kept, self._retired = sum(episode.size for episode in current), 0

    def forget_prelude(self, log: LogFile, prelude: Episode) -> None:
        self._kept -= prelude.size
        log.episode, log.has_begun = None, True

    def note_progress(self, at: float) -> bool:
        episodes = (log.episode for log in self.files.values() if log.episode and not log.episode.resumed)
        survived = [each for each in episodes if each.last.time is not None and at - each.last.time > OUTLAST_SECONDS]
        for episode in survived:
            episode.resumed = True
        return bool(survived)

    def latest_episodes(self) -> list[Episode]:
        episodes = [log.episode for log in self.files.values() if log.episode is not None]
        for episode in episodes:
            self._check_resumed(episode)
        return latest_of(episodes)

    def _check_resumed(self, episode: Episode) -> None:
        if self._last_advance and (self._last_advance.seconds_after(episode.last) or 0) > OUTLAST_SECONDS:
            episode.resumed = True

    def note_trouble(self, sighting: Sighting, log: LogFile, severity: Severity, anew: bool = False) -> Episode:
        """Returns the episode that it belongs to. With `anew`, that is never the present one."""
        episode = log.episode
        if episode is not None and self._last_advance:
            self._check_resumed(episode)
        if episode is None or anew or episode.is_ended_by(sighting):
            if episode:
                self._kept -= episode.size
                self._retired += episode.size
            episode = log.episode = Episode(sighting, log.attempt, episode)
            episode.may_be_prelude = not log.has_begun
            if log.last_run and len(self.files) == 1:
                self._ranks.forget_before(log.last_run.order)
        episode.touch(sighting, severity)
        if severity and sighting.time is not None and sighting.time > (self.last_failure_at or 0.0):
            self.last_failure_at = sighting.time
        return episode

    def _has_room(self, extra: int = 0) -> bool:
        has_room = self._kept < RANKS_PER_JOB + extra
        self._kept += has_room
        self.dropped += not has_room
        return has_room

    def add_fault(self, event: Fault, sighting: Sighting, log: LogFile) -> None:
        severity = event.severity
        if log.finished and event.role is Role.VICTIM and event.cause in _TEARDOWN:
            severity = Severity.HINT  # the first rank to exit takes the store and its sockets with it
        if log.is_shut_down and _follows_from_a_shutdown(event):
            return
        if event.trait is Trait.LOGGED and self._is_routine(event, log):
            return
        if event.trait is Trait.LOGGED and log.routine and log.routine.has_any:
            severity = Severity.HINT  # This program catches errors, and goes on.
        if severity is Severity.HINT and log.episode and log.episode.severity and log.episode.resumed:
            return
        episode = self.note_trouble(sighting, log, severity)
        episode.note_fault(event)
        if event.cause is Cause.TERMINATED and event.role is not Role.VICTIM and severity and sighting.time is not None:
            self.terminated_at = sighting.time
        key = event.summary, severity, event.rank, event.local_rank, event.blames + event.clears
        if key not in episode.faults and self._has_room(0 if event.role is Role.VICTIM else _ROOM_FOR_CAUSES):
            episode.faults[key] = sighting

    def _is_routine(self, event: Fault, log: LogFile) -> bool:
        log.routine = log.routine or RoutineErrors()
        is_routine = log.routine.is_routine(event, log.step or 0)
        if is_routine and log.episode and log.episode.was_caught():
            log.episode.resumed = True
        return is_routine

    def add_exit(self, event: Exit, sighting: Sighting, log: LogFile) -> None:
        if event.code == 0:
            return
        episode = self.note_trouble(sighting, log, Severity.FATAL)
        key = event.rank, event.local_rank, event.code
        if key not in episode.exits and self._has_room(_ROOM_FOR_CAUSES):
            # The table gives the global rank of the worker that an earlier line reported.
            if earlier := episode.exits.pop((None, event.local_rank, event.code), None):
                self._kept -= 1
                sighting = replace(earlier, event=replace(event, line=earlier.event.line))
            episode.exits[key] = sighting
            episode.note_exit(event)

    def add_milestone(self, event: Milestone, sighting: Sighting, log: LogFile) -> None:
        log.has_begun = log.has_begun or event.stage is not Stage.BEGUN
        if event.stage in (Stage.LAUNCHED, Stage.BEGUN):
            self._begin_run(sighting, log)
        if event.world_size:
            self._ranks.note_world_size(event.world_size)
        episode = log.episode
        ended = episode is not None and episode.severity is Severity.FATAL
        match event.stage:
            case Stage.STOPPING if event.pid is not None and not (ended and episode and episode.resumed):
                episode = self.note_trouble(sighting, log, Severity.ERROR)
                if event.pid not in episode.stopped_pids and self._has_room():
                    episode.stopped_pids.add(event.pid)
            case Stage.RANK_DONE if event.rank is not None:
                self._ranks.done[event.rank] = sighting
            case Stage.LAUNCHED | Stage.BEGUN | Stage.RESTARTED:
                log.finished, log.is_shut_down, log.bars, log.routine = False, False, Bars(), None
                if episode and (ended or episode.is_start_up_noise()):
                    episode.resumed = True
            case Stage.FINISHED:
                log.finished = True
                log.bars.note_report(has_loss=False)
                if episode and not ended:
                    episode.resumed = True
                elif episode and episode.resumed and not episode.next_run and not _is_before(sighting, episode):
                    episode.next_run = sighting
            case Stage.SERVING if episode and episode.was_caught():
                episode.resumed = True
            case Stage.SHUTTING_DOWN if not log.step:  # A training job may outlive a server of its own.
                if episode and episode.was_caught():
                    episode.resumed = True
                log.is_shut_down = episode is None or episode.resumed
            case Stage.RECOVERED if episode and not ended:
                episode.resumed = True
            case Stage.CONNECTED if episode and episode.is_start_up_noise():
                episode.resumed = True

    def _begin_run(self, sighting: Sighting, log: LogFile) -> None:
        """Each node's launcher announces itself too, but before anything has ended."""
        episode = log.episode if log.episode and log.episode.severity else None
        if episode and (episode.next_run or _is_before(sighting, episode)):
            episode = None
        if episode:
            episode.resumed, episode.next_run = True, sighting
        if log.finished or (episode and not (episode.may_be_prelude and episode.is_start_up_noise())):
            log.last_run = sighting
            self._ranks.begin_run()

    def add_progress(self, event: Progress, sighting: Sighting, log: LogFile) -> None:
        if event.untitled_bar and not log.bars.is_training(event):
            return
        if event.step is None and event.from_trainer:
            log.bars.note_report(has_loss=event.loss is not None)
        self.last_progress, log.has_begun = event, True
        goes_back = event.step is not None and event.step < (log.step or 0)
        if event.step is not None:
            if event.step == log.step:
                return
            log.step, log.finished, log.is_shut_down = event.step, False, False
            # A second file holds another rank's view of the same steps, or an earlier part of the run.
            latest = self._last_advance
            gap = sighting.seconds_after(latest) if latest else None
            is_later = event.step > (self.last_step or 0) if gap is None else gap >= 0
            if is_later or latest is None or latest.file == sighting.file:
                self.last_step, self._last_advance = event.step, sighting
        if log.episode is not None:
            log.episode.note_step(
                sighting, (event.loss or 0.0) if event.step is None else event.step, goes_back=goes_back
            )


def _follows_from_a_shutdown(event: Fault) -> bool:
    is_interrupt = event.cause is Cause.TERMINATED and event.severity is Severity.ERROR
    return event.role is Role.VICTIM or event.trait in (Trait.LOGGED, Trait.SEEN_TO_DIE) or is_interrupt


def _is_before(sighting: Sighting, episode: Episode) -> bool:
    """As in logs of several nodes that were joined end to end."""
    return (sighting.seconds_after(episode.last) or 0) < -1
