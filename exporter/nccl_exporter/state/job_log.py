"""Gathers the log events of one job: bounded, with each fact kept once. `analyze` and the daemon share it."""

import re
from collections.abc import Iterable, Mapping, Set

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.events.logs import (
    Cause,
    Clock,
    CollectiveTimed,
    Exit,
    Fault,
    LogEvent,
    Milestone,
    NonFiniteLoss,
    Progress,
    Role,
    SeqNums,
    Severity,
    Stage,
    Timeout,
    Transport,
)
from nccl_exporter.limits import GROUPS_PER_RANK, RANKS_PER_JOB
from nccl_exporter.state.episodes import Episode, Sighting
from nccl_exporter.state.timeouts import KnownTimeout, TimeoutBook

# torchrun's --log-dir and the kubelet give each restart a file of its own.
_ATTEMPT = re.compile(r"(.*/)attempt_(\d{1,9})/|(.*_[0-9a-f-]{32,36}/[^/]+/)(\d{1,9})\.log")
_STEPS_OUTLAST_SECONDS = 30
_ROOM_FOR_CAUSES = 1024


class KnownCounters(Struct, gc=False):
    event: SeqNums  # with the rank and group resolved
    sighting: Sighting
    episode: Episode | None


class _File:
    __slots__ = ("episode", "finished", "first_rank", "outer_bar", "step")

    def __init__(self) -> None:
        self.episode: Episode | None = None
        self.step: int | None = None
        self.outer_bar: Progress | None = None
        self.finished = False
        self.first_rank: set[int] = set()  # global less local rank: one value, if the file is one node's


class JobLog:
    def __init__(self) -> None:
        self.is_training = False
        self.world_size: int | None = None
        self.last_step: int | None = None
        self.non_finite_losses = 0
        self.last_timeout_at: float | None = None
        self.last_failure_at: float | None = None
        self.terminated_at: float | None = None
        self.has_subgroups = False  # some line gave a group rank that is not its global rank
        self.done_ranks: dict[int, Sighting] = {}
        self._files: dict[str, _File] = {}
        self._timeouts = TimeoutBook()
        self._counters: dict[int | tuple[int | None], dict[str, KnownCounters]] = {}
        self._ranks: set[int] = set()
        self._last_advance: Sighting | None = None
        self._order = 0
        self._kept = 0
        self._counters_kept = 0
        self._dropped = 0

    @property
    def dropped(self) -> int:
        return self._dropped + self._timeouts.dropped

    def add(self, event: LogEvent, file: str, at: float | None = None) -> None:
        if isinstance(event, CollectiveTimed | Transport):
            self.is_training = True
            return
        log = self._files.get(file)
        if log is None and len(self._files) < RANKS_PER_JOB:
            log = self._files[file] = _File()
        if log is None or (event.rank or 0) >= RANKS_PER_JOB:
            self._dropped += 1
            return
        if event.rank is not None:
            self._ranks.add(event.rank)
            self.is_training = True
            if event.local_rank is not None and len(log.first_rank) < 2:
                log.first_rank.add(event.rank - event.local_rank)
        self._order += 1
        if at is None:
            sighting = Sighting(event, file, self._order, event.time, event.clock)
        else:
            sighting = Sighting(event, file, self._order, at, Clock.OBSERVED)
        if isinstance(event, Progress):
            self._add_progress(event, sighting, log)
        elif isinstance(event, Timeout):
            self._add_timeout(event, sighting, log)
        elif isinstance(event, SeqNums):
            self._add_counters(event, sighting, log)
        elif isinstance(event, Fault):
            self._add_fault(event, sighting, log)
        elif isinstance(event, Exit):
            self._add_exit(event, sighting, log)
        elif isinstance(event, Milestone):
            self._add_milestone(event, sighting, log)
        elif isinstance(event, NonFiniteLoss):
            self.non_finite_losses += 1

    def timeout_counts(self) -> Mapping[int | None, int]:
        return self._timeouts.counts

    def timeouts(self) -> Iterable[KnownTimeout]:
        return self._timeouts

    def counters(self) -> Iterable[KnownCounters]:
        return (known for groups in self._counters.values() for known in groups.values())

    def seqnums(self) -> Iterable[SeqNums]:
        """The latest counters of each global rank and group."""
        return (known.event for known in self.counters() if known.event.rank is not None)

    def ranks(self) -> Set[int]:
        return self._ranks

    def exit_codes(self, *, whole_job: bool = False) -> Mapping[int, int]:
        """By global rank, for the latest episode."""
        codes = {}
        for episode in self.latest_episodes():
            for (_, _, code), sighting in episode.exits.items():
                if (rank := self.rank_of(sighting, whole_job=whole_job)) is not None:
                    codes[rank] = code
        return codes

    def rank_of(self, sighting: Sighting, *, whole_job: bool = False) -> int | None:
        """The global rank, worked out from the local one where the file shows how the two relate."""
        event = sighting.event
        if event.rank is not None or event.local_rank is None:
            return event.rank
        if first_rank := self._files[sighting.file].first_rank:
            return event.local_rank + min(first_rank) if len(first_rank) == 1 else None
        one_node = len(self._ranks) <= 8 and max(self._ranks, default=0) < 8 and (self.world_size or 0) <= 8
        return event.local_rank if one_node and (whole_job or 0 in self._ranks) else None

    def has_resumed(self, episode: Episode) -> bool:
        gap = self._last_advance.seconds_after(episode.last) if self._last_advance else None
        return episode.resumed or (gap is not None and gap > _STEPS_OUTLAST_SECONDS)

    def latest_episodes(self) -> list[Episode]:
        """The part of the latest failure that each file holds. What training survived is left out."""
        attempts = {file: _attempt(file) for file, log in self._files.items() if log.episode is not None}
        episodes = {
            file: episode
            for file in attempts
            if (episode := self._files[file].episode) is not None
            and (episode.severity is Severity.FATAL or not self.has_resumed(episode))
        }
        newest: dict[str, int] = {}
        latest: dict[Clock, Episode] = {}
        for file, episode in episodes.items():
            if episode.severity > Severity.HINT:
                run, attempt = attempts[file]
                newest[run] = max(attempt, newest.get(run, 0))
                rival = latest.setdefault(episode.last.clock, episode)
                if (episode.last.seconds_after(rival.last) or 0) > 0:
                    latest[episode.last.clock] = episode
        return [
            episode
            for file, episode in episodes.items()
            if attempts[file][1] >= newest.get(attempts[file][0], 0)
            and not self._is_superseded(episode, latest.get(episode.last.clock, episode))
        ]

    def _is_superseded(self, episode: Episode, latest: Episode) -> bool:
        if episode.is_long_before(latest.last):
            return True
        gap = latest.first.seconds_after(episode.last)
        return gap is not None and gap > _STEPS_OUTLAST_SECONDS and self.has_resumed(episode)

    def _episode(self, sighting: Sighting, log: _File, severity: Severity, *, anew: bool = False) -> Episode:
        episode = log.episode
        if episode is not None and self._last_advance is not None:
            episode.resumed = self.has_resumed(episode)
        if episode is None or anew or episode.is_ended_by(sighting):
            survived = episode is not None and episode.resumed and episode.severity is Severity.ERROR
            self._kept -= len(episode or ())
            episode = log.episode = Episode(sighting, episode if survived else None)
        episode.touch(sighting, severity)
        if severity > Severity.HINT and sighting.time is not None:
            self.last_failure_at = max(sighting.time, self.last_failure_at or 0)
        return episode

    def _global_rank(self, event: Timeout | SeqNums) -> int | None:
        """Before 2.2 a line has only its group rank, which is global unless something says otherwise."""
        if event.rank is not None:
            self.has_subgroups = self.has_subgroups or event.group_rank not in (None, event.rank)
            return event.rank
        if event.in_subgroup or (event.group_rank or 0) >= RANKS_PER_JOB:
            return None
        return event.group_rank if event.group == "0" or not self.has_subgroups else None

    def _add_timeout(self, event: Timeout, sighting: Sighting, log: _File) -> None:
        self.is_training = True
        anew = self._timeouts.repeated(event, sighting, log.episode)
        # Only the first rank to time out again opens the episode.
        anew = anew and log.episode is not None and _who(event) in log.episode.timed_out.get(event.seq, ())
        episode = self._episode(sighting, log, Severity.FATAL, anew=anew)
        rank = self._global_rank(event) if event.group_rank is not None else self.rank_of(sighting)
        if event.seq not in episode.timed_out:
            episode.timed_out = {event.seq: set()}
        if len(episode.timed_out[event.seq]) < RANKS_PER_JOB:
            episode.timed_out[event.seq].add(_who(event))
        episode.longest_timeout_ms = max(episode.longest_timeout_ms, event.timeout_ms or 0)
        if self._timeouts.add(event, sighting, episode, rank):
            if rank is not None:
                self._ranks.add(rank)
                episode.troubled.add(rank)
            if sighting.time is not None:
                self.last_timeout_at = max(sighting.time, self.last_timeout_at or 0)

    def _add_counters(self, event: SeqNums, sighting: Sighting, log: _File) -> None:
        self.is_training = True
        if event.failed_seq is not None:
            self._episode(sighting, log, Severity.FATAL)
            self._timeouts.name_group(event)
        elif event.last_enqueued is None:
            return
        rank = self._global_rank(event)
        owner = (event.group_rank,) if rank is None else rank
        groups = self._counters.get(owner, {})
        group = event.group or "0"
        if group not in groups:
            if len(groups) >= GROUPS_PER_RANK or self._counters_kept >= RANKS_PER_JOB:
                self._dropped += 1
                return
            self._counters_kept += 1
            self._counters[owner] = groups
        elif event.failed_seq is None and groups[group].episode is log.episode and groups[group].event.failed_seq:
            return  # a dump signal repeats what the watchdog said
        if rank != event.rank or event.group is None:
            event = replace(event, rank=rank, group=group)
        groups[group] = KnownCounters(event, sighting, log.episode)

    def _add_fault(self, event: Fault, sighting: Sighting, log: _File) -> None:
        self.is_training = self.is_training or event.from_trainer
        severity = event.severity
        if severity is Severity.ERROR and event.role is Role.VICTIM and event.cause is Cause.RENDEZVOUS_FAILURE:
            # A job that has finished takes its store away from ranks that are slower to exit.
            severity = Severity.HINT if log.finished else severity
        if severity is Severity.HINT and log.episode is not None and self.has_resumed(log.episode):
            if log.episode.severity is Severity.FATAL:
                return
        episode = self._episode(sighting, log, severity)
        if event.cause is Cause.TERMINATED and severity > Severity.HINT and sighting.time is not None:
            self.terminated_at = sighting.time
        if event.role is Role.ORIGIN and not event.reprint:
            if event.rank is None:
                episode.unranked_errors += 1
            else:
                episode.troubled.add(event.rank)
        key = event.summary, severity, event.rank, event.local_rank, event.blames + event.clears
        if key not in episode.faults and self._has_room(0 if event.role is Role.VICTIM else _ROOM_FOR_CAUSES):
            episode.faults[key] = sighting

    def _add_exit(self, event: Exit, sighting: Sighting, log: _File) -> None:
        self.is_training = self.is_training or event.local_rank is not None
        if event.code == 0:
            return
        episode = self._episode(sighting, log, Severity.FATAL)
        key = event.rank, event.local_rank, event.code
        if key not in episode.exits and self._has_room(_ROOM_FOR_CAUSES):
            # The table gives the global rank of the worker that an earlier line reported.
            earlier = episode.exits.pop((None, event.local_rank, event.code), None)
            if earlier is not None:
                self._kept -= 1
                sighting = replace(earlier, event=replace(event, line=earlier.event.line))
            episode.exits[key] = sighting

    def _has_room(self, extra: int) -> bool:
        has_room = self._kept < RANKS_PER_JOB + extra
        self._kept += has_room
        self._dropped += not has_room
        return has_room

    def _add_milestone(self, event: Milestone, sighting: Sighting, log: _File) -> None:
        self.is_training = self.is_training or event.stage is not Stage.FINISHED
        if event.world_size and event.world_size <= RANKS_PER_JOB:
            self.world_size = max(event.world_size, self.world_size or 0)
        episode = log.episode
        if event.stage is Stage.STOPPING and event.pid is not None:
            if episode is None or episode.severity < Severity.FATAL or not episode.resumed:
                episode = self._episode(sighting, log, Severity.ERROR)
                if len(episode.stopped_pids) < RANKS_PER_JOB:
                    episode.stopped_pids.add(event.pid)
        elif event.stage is Stage.RANK_DONE and event.rank is not None:
            self.done_ranks[event.rank] = sighting
        elif event.stage is Stage.LAUNCHED:
            log.finished, log.outer_bar = False, None
            if episode is not None and episode.severity is Severity.FATAL:
                episode.resumed = True
        elif event.stage is Stage.FINISHED:
            log.finished = True
            if episode is not None and episode.severity < Severity.FATAL:
                episode.resumed = True
        elif event.stage is Stage.CONNECTED and episode is not None and _is_start_up_noise(episode):
            episode.resumed = True

    def _add_progress(self, event: Progress, sighting: Sighting, log: _File) -> None:
        self.is_training = self.is_training or event.from_trainer
        if event.untitled_bar:
            outer = log.outer_bar
            if outer and (event.total or 0) < (outer.total or 0) and 0 < (outer.step or 0) < (outer.total or 0):
                return  # an evaluation inside the training loop
            log.outer_bar = event
        before = log.step
        if event.step is not None:
            if event.step == before:
                return
            log.step = event.step
            # A second file holds another rank's view of the same steps, or an earlier part of the run.
            latest = self._last_advance
            gap = sighting.seconds_after(latest) if latest else None
            same_file = latest is None or latest.file == sighting.file
            if same_file or (gap >= 0 if gap is not None else event.step > (self.last_step or 0)):
                self.last_step = event.step
                self._last_advance = sighting
        episode = log.episode
        if episode is None or episode.resumed or (sighting.seconds_after(episode.last) or 0) < -1:
            return
        # Other ranks can finish the step in which one of them fails.
        episode.steps_since.add(event.step if event.step is not None else event.loss or 0.0)
        episode.resumed = len(episode.steps_since) >= 2


def _who(event: Timeout) -> int | None:
    return event.group_rank if event.rank is None else event.rank


def _attempt(file: str) -> tuple[str, int]:
    found = _ATTEMPT.match("/" + file)
    return (found[1] or found[3], int(found[2] or found[4])) if found else ("", 0)


def _is_start_up_noise(episode: Episode) -> bool:
    """Optional imports fail loudly. If the ranks then connect, those tracebacks were harmless."""
    return (
        episode.severity is Severity.ERROR
        and len(episode.faults) < 16
        and all(
            isinstance(seen.event, Fault)
            and seen.event.rank is None
            and seen.event.cause in (Cause.APPLICATION_ERROR, Cause.UNKNOWN)
            for seen in episode.faults.values()
        )
    )
