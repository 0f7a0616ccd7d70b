"""Gathers the log events of one job: bounded, with each fact kept once. `analyze` and the daemon share it."""

from collections.abc import Iterable, Mapping, Set

from msgspec.structs import replace

from nccl_exporter.events.logs import (
    Clock,
    CollectiveTimed,
    Exit,
    Fault,
    LogEvent,
    Milestone,
    NonFiniteLoss,
    Progress,
    SeqNums,
    Stage,
    Timeout,
    Transport,
)
from nccl_exporter.limits import RANKS_PER_JOB
from nccl_exporter.state.counters import KnownCounters
from nccl_exporter.state.episodes import Episode, Sighting
from nccl_exporter.state.logged_ranks import LoggedRanks
from nccl_exporter.state.logged_waits import LoggedWaits
from nccl_exporter.state.runs import LogFile, Runs
from nccl_exporter.state.timeouts import KnownTimeout

_ERROR_WEIGHT = 2  # An error keeps its text.
_OBSERVED = Clock.OBSERVED  # Python 3.11 is slow to look up a member, and a flood would do so for each line.
_OF_ANY_PROGRAM = (Stage.BEGUN, Stage.FINISHED, Stage.ABRIDGED, Stage.SERVING, Stage.SHUTTING_DOWN)


class JobLog:
    def __init__(self) -> None:
        self.is_training = False
        self.non_finite_losses = 0
        self.is_abridged = False  # some ranks' lines were left out as repeats, or could not be read
        self._ranks = LoggedRanks()
        self._runs = Runs(self._ranks)
        self._waits = LoggedWaits(self._ranks, self._runs)
        self._order = self._dropped = self._cut_at = 0

    def add(self, event: LogEvent, file: str, at: float | None = None) -> None:
        """`at` is the time by the daemon's clock. Without it, events are dated by their own lines."""
        if type(event) is CollectiveTimed:  # It says nothing of a failure.
            self.is_training = True
            return
        files = self._runs.files
        log = files.get(file)
        if log is None and len(files) < RANKS_PER_JOB:
            log = files[file] = LogFile(file)
        rank = event.rank
        if log is None or (rank is not None and rank >= RANKS_PER_JOB):
            self._dropped += 1
            return
        order = self._order = self._order + 1
        if rank is not None:
            self._ranks.last_lines[rank] = order
            self.is_training = True
            if event.local_rank is not None:
                self._ranks.note_first_rank(log.launcher, rank - event.local_rank)
        if (episode := log.episode) and episode.may_be_prelude and episode.is_prelude_to(event):
            self._runs.forget_prelude(log, episode)
        if at is None:
            sighting = Sighting(event, file, order, event.time, event.clock)
        else:
            sighting = Sighting(event, file, order, at, _OBSERVED)
        if isinstance(event, Timeout):  # apart, since a flood is made of these
            self.is_training = True
            self._waits.add_timeout(event, sighting, log)
        else:
            self._add_other(event, sighting, log)

    def _add_other(self, event: LogEvent, sighting: Sighting, log: LogFile) -> None:
        if isinstance(event, Progress):
            self.is_training |= event.from_trainer
            self._runs.add_progress(event, sighting, log)
        elif isinstance(event, Fault):
            self.is_training |= event.from_trainer
            self._runs.add_fault(event, sighting, log)
        elif isinstance(event, SeqNums):
            self.is_training = True
            self._waits.add_counters(event, sighting, log)
        elif isinstance(event, Exit):
            self.is_training |= event.local_rank is not None
            self._runs.add_exit(event, sighting, log)
        elif isinstance(event, Milestone):
            self.is_training |= event.stage not in _OF_ANY_PROGRAM
            self.is_abridged |= event.stage is Stage.ABRIDGED
            self._runs.add_milestone(event, sighting, log)
        elif isinstance(event, NonFiniteLoss):
            self.non_finite_losses += 1
        elif isinstance(event, Transport):
            self.is_training = True
            if log.episode and log.episode.has_fallback():
                log.episode.resumed = True

    def note_progress(self, at: float) -> bool:
        """Every rank has made progress as late as this, by the daemon's clock. Returns whether an error is survived."""
        return self._runs.note_progress(at)

    def cut(self, keep: int, ranks_in_sight: Set[int]) -> None:
        """Keeps the first `keep` details of each kind, and the count of timeouts."""
        timeouts, counters = self._waits.timeouts, self._waits.counters
        timeouts.cut(keep, self._ranks.cut(keep, ranks_in_sight))
        counters.cut(keep)
        self._runs.cut(keep, {known.episode for known in timeouts} | {known.episode for known in counters})
        self._cut_at = self._order

    @property
    def is_cut(self) -> bool:
        """Whether the latest failure has lost details."""
        return bool(self._cut_at) and any(episode.first.order <= self._cut_at for episode in self.latest_episodes())

    @property
    def dropped(self) -> int:
        return self._dropped + self._runs.dropped + self._waits.timeouts.dropped + self._waits.counters.dropped

    @property
    def size(self) -> int:
        """How many details it keeps, in all."""
        return (
            len(self._ranks) + len(self._waits.timeouts) + len(self._waits.counters) + _ERROR_WEIGHT * self._runs.size
        )

    @property
    def finished(self) -> bool:
        return any(log.finished for log in self._runs.files.values())

    @property
    def has_failed(self) -> bool:
        episodes = (log.episode for log in self._runs.files.values())
        return any(episode and episode.severity and not episode.resumed for episode in episodes)

    @property
    def last_step(self) -> int | None:
        return self._runs.last_step

    @property
    def last_failure_at(self) -> float | None:
        return self._runs.last_failure_at

    @property
    def terminated_at(self) -> float | None:
        return self._runs.terminated_at

    @property
    def last_timeout_at(self) -> float | None:
        return self._waits.last_timeout_at

    @property
    def world_size(self) -> int | None:
        return self._ranks.world_size

    @property
    def has_subgroups(self) -> bool:
        return self._ranks.has_subgroups

    @property
    def done_ranks(self) -> Mapping[int, Sighting]:
        return self._ranks.done

    def last_runs(self) -> list[Sighting]:
        """The start of the last run, in each file that holds an earlier one."""
        return [log.last_run for log in self._runs.files.values() if log.last_run]

    def is_last_step(self, event: Progress) -> bool:
        return event is self._runs.last_progress and event.step == self.last_step

    def timeout_counts(self) -> Mapping[int | None, int]:
        return self._waits.timeouts.counts

    def timeouts(self, *, whole_job: bool = False) -> Iterable[KnownTimeout]:
        for known in self._waits.timeouts:
            is_local = known.rank is None and known.event.group_rank is None
            yield replace(known, rank=self.rank_of(known.sighting, whole_job=whole_job)) if is_local else known

    def counters(self) -> Iterable[KnownCounters]:
        return self._waits.counters

    def seqnums(self) -> Iterable[SeqNums]:
        """The latest counters of each global rank and group."""
        return (known.event for known in self._waits.counters if known.event.rank is not None)

    def ranks(self) -> Set[int]:
        return self._ranks.last_lines.keys()

    def first_ranks(self) -> Iterable[int]:
        """The global rank of each launcher's first worker, where that is known."""
        return self._ranks.first_ranks()

    def exit_codes(self, *, whole_job: bool = False) -> Mapping[int, int]:
        """By global rank, for the latest failure."""
        return {
            rank: code
            for episode in self.latest_episodes()
            for (_, _, code), sighting in episode.exits.items()
            if (rank := self.rank_of(sighting, whole_job=whole_job)) is not None
        }

    def rank_of(self, sighting: Sighting, *, whole_job: bool = False) -> int | None:
        """The global rank, worked out from the local one where the logs show how the two relate."""
        return self._ranks.rank_of(sighting.event, self._runs.files[sighting.file].launcher, whole_job=whole_job)

    def latest_episodes(self) -> list[Episode]:
        """The part of the latest failure that each file holds. What training survived is left out."""
        return self._runs.latest_episodes()
