"""Which jobs may have been using a port that broke down. Its counters do not tell whose traffic it carried."""

from collections.abc import Sequence
from typing import NamedTuple

from nccl_exporter.events.base import Instant, JobKey
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.state.node import NodeState
from nccl_exporter.state.rank import Rank

# A job can die of a breakdown before the poll that notices it.
_JUST_ENDED = 30.0
# Earlier progress may have been under way already, and later progress may be a rank that gives up.
_RUNS_ON_FROM, _RUNS_ON_UNTIL = 5.0, 20.0


class _Users(NamedTuple):
    noticed_at: float  # monotonic
    processes: dict[JobKey, set[str]]  # of the jobs that span nodes
    ran_on: set[JobKey]  # with the port down

    def may_be_others_than(self, key: JobKey) -> bool:
        others = self.processes.keys() - {key}
        return bool(others - self.ran_on if key in self.processes else others)


class PortUsers:
    def __init__(self, state: NodeState) -> None:
        self._state = state
        self._users: dict[Breakdown, _Users] = {}

    def update(self, now: Instant) -> None:
        ports = self._state.ports
        self._users = {each: self._users.get(each) or self._present(now.mono) for each in ports.breakdowns()}
        for breakdown, users in self._users.items():
            is_recent = now.mono - users.noticed_at <= _RUNS_ON_UNTIL
            if is_recent and not any(port.is_active for port in ports.readings or () if port.name == breakdown.device):
                self._note_those_that_run_on(users)

    def of_job(self, key: JobKey) -> tuple[tuple[Breakdown, ...], float]:
        """The breakdowns that can be no other job's, and since when none of its own can have been left out."""
        own, watched_since = [], self._state.ports.watched_since
        for breakdown, users in self._users.items():
            if users.may_be_others_than(key):
                # It may still be this job's too, and then a switch's fault, for which no other node is to be named.
                watched_since = max(watched_since, breakdown.at + _RUNS_ON_UNTIL)
            else:
                own.append(breakdown)
        return tuple(own), watched_since

    def _present(self, now: float) -> _Users:
        jobs = {key: job.ranks() for key, job in self._state.jobs.items()}
        return _Users(
            noticed_at=now,
            ran_on=set(),
            processes={
                key: {rank.process.key for rank in ranks} for key, ranks in jobs.items() if _needs_network(ranks, now)
            },
        )

    def _note_those_that_run_on(self, users: _Users) -> None:
        for key, processes in users.processes.items():
            job = self._state.jobs.get(key)
            moved = {
                rank.process.key
                for rank in (job.ranks() if job else ())
                if rank.record and (rank.record.progress or 0) > users.noticed_at + _RUNS_ON_FROM
            }
            if processes <= moved:
                users.ran_on.add(key)


def _needs_network(ranks: Sequence[Rank], now: float) -> bool:
    return any(
        rank.world_size > len(ranks) and (not rank.ended or now - rank.ended.mono < _JUST_ENDED) for rank in ranks
    )
