"""Tells when judging again would only move counters: every rank keeps making progress, and nothing else happens.

A snapshot may then stand for some seconds. In any doubt the answer is no, so that no stall is found later for it.
"""

from nccl_exporter.events.base import CollectorHealth, Event
from nccl_exporter.events.files import LogRead, LogTotals
from nccl_exporter.events.gpus import GpusRead
from nccl_exporter.events.hardware import PortsRead
from nccl_exporter.events.logs import CollectiveTimed, Progress
from nccl_exporter.events.ranks import RankSeen, RankState
from nccl_exporter.events.schedulers import PodsScanned
from nccl_exporter.live.rank_watch import quiet_after
from nccl_exporter.live.snapshot import JobView, Snapshot
from nccl_exporter.state.job import Job
from nccl_exporter.state.node import NodeState
from nccl_exporter.state.rank import Rank

_LONGEST = 4.5  # for figures that are sampled, and for what only time brings, such as a collector's silence
_STEP_WAITS = 1.9  # With one more tick, that is as long as the ledger takes a logged step for new.
_READINGS = frozenset({RankSeen, CollectorHealth, LogTotals, GpusRead, PortsRead, PodsScanned})
_FIGURES = frozenset({Progress, CollectiveTimed})


def is_routine(event: Event) -> bool:
    """Whether a healthy node brings it all the time. Any other event is judged at once."""
    if type(event) is LogRead:
        return _FIGURES.issuperset(map(type, event.events))
    return type(event) in _READINGS


class Calm:
    """To be made from a snapshot while the state is still as it was judged."""

    def __init__(self, state: NodeState, snapshot: Snapshot) -> None:
        self._state, self._snapshot = state, snapshot
        self._placings = state.placings
        self._jobs = [(state.jobs[view.key], view) for view in snapshot.jobs]
        self._was_calm = not snapshot.quiet_ranks and not snapshot.stack_requests and all(map(_is_well, snapshot.jobs))

    @property
    def quiet_after(self) -> float:
        """The seconds without progress that every live rank is allowed. None are, unless all was calm."""
        if not self._was_calm:
            return 0
        return min((quiet_after(view.threshold) for _, view in self._jobs if view.ranks), default=0)

    def holds(self, now: float) -> bool:
        """Given that only routine events have come since."""
        state, judged_at = self._state, self._snapshot.at.mono
        if not self._was_calm or now - judged_at > _LONGEST or state.placings != self._placings:
            return False
        readings, earlier = state.gpus.readings, self._snapshot.gpus.readings
        if readings is not earlier and [gpu.pids for gpu in readings] != [gpu.pids for gpu in earlier]:
            return False  # A process on a GPU may be a rank, and the search for ranks must hear of it.
        return all(_goes_on(job, view.threshold, judged_at, now) for job, view in self._jobs)


def _is_well(job: JobView) -> bool:
    if job.is_stalled or job.verdict.excuse:
        return False
    if all(rank.exit for rank in job.ranks):
        return True
    return not job.evidence.has_signs and all(rank.state is RankState.RUNNING for rank in job.ranks)


def _goes_on(job: Job, threshold: float, judged_at: float, now: float) -> bool:
    live = [rank for rank in job.members.values() if rank.ended is None]
    if live and judged_at < (job.training.moved_at or 0) < now - _STEP_WAITS:
        return False
    since = now - quiet_after(threshold)
    return all(_has_moved(rank, since) for rank in live)


def _has_moved(rank: Rank, since: float) -> bool:
    """Only by a probe that books its own time. Without one, the ledger needs to see each step."""
    record = rank.record
    if record is None or record.account is None or record.progress is None:
        return False
    return record.progress >= since and not record.pending and record.stack is None and rank.run_state in ("", "R", "S")
