"""The timeouts and sequence numbers in a job's logs, each filed under its rank and its episode."""

from msgspec.structs import replace

from nccl_exporter.events.logs import SeqNums, Severity, Timeout
from nccl_exporter.state.counters import CounterBook
from nccl_exporter.state.episodes import Sighting
from nccl_exporter.state.logged_ranks import LoggedRanks
from nccl_exporter.state.runs import LogFile, Runs
from nccl_exporter.state.timeouts import TimeoutBook, work_of

_FATAL = Severity.FATAL  # Python 3.11 is slow to look up a member, and a flood would do so for each line.


class LoggedWaits:
    def __init__(self, ranks: LoggedRanks, runs: Runs) -> None:
        self._ranks, self._runs = ranks, runs
        self.timeouts = TimeoutBook()
        self.counters = CounterBook()
        self.last_timeout_at: float | None = None

    def add_timeout(self, event: Timeout, sighting: Sighting, log: LogFile) -> None:
        if event.rank is None and event.local_rank is not None:
            event = replace(event, rank=self._ranks.by_launcher(event.local_rank, log.launcher))
        work = work_of(event)
        known = self.timeouts.find(event, work)
        if known is None:
            if self.timeouts.marks and self.timeouts.repeats_one_cut(event):
                return
        elif known.is_printed_again_by(event, sighting, log.episode, log.attempt):
            self.timeouts.complete(known, event)
            self._ranks.learn_rank_of(event, log.launcher, sighting.order)
            if log.episode is None:
                self._runs.note_trouble(sighting, log, _FATAL)
            return
        episode = self._runs.note_trouble(sighting, log, _FATAL, known is not None and known.episode is log.episode)
        episode.note_timeout(event)
        rank = self._ranks.learn_rank_of(event, log.launcher, sighting.order)
        self.timeouts.add(event, work, sighting, episode, rank)
        if sighting.time is not None and sighting.time > (self.last_timeout_at or 0.0):
            self.last_timeout_at = sighting.time

    def add_counters(self, event: SeqNums, sighting: Sighting, log: LogFile) -> None:
        if event.failed_seq is not None:
            self._runs.note_trouble(sighting, log, _FATAL)
            self.timeouts.name_group(event)
        elif event.last_enqueued is None:
            return
        self.counters.add(event, sighting, log.episode, self._ranks.learn_rank_of(event, log.launcher, sighting.order))
