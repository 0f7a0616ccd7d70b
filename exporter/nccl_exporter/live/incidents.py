"""Turns stalls into incidents that open once and close once, and counts what they cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nccl_exporter import limits
from nccl_exporter.blame import Kind
from nccl_exporter.blame.evidence import shortest_timeout
from nccl_exporter.blame.kinds import HALTED_STATES, NO_KNOWN_CAUSE, STALL_CAUSES
from nccl_exporter.events.base import Instant, JobKey
from nccl_exporter.events.ranks import GONE_STATES, RankState
from nccl_exporter.live.snapshot import JobView

# Ranks cross the threshold moments apart, and stacks take a moment more.
_SETTLE = 4.0
# An abort frees the host, which may get through more operations before it fails.
_OUTLIVES_ABORT = 5.0
_UNSETTLED = (RankState.RUNNING, RankState.UNKNOWN)
# The other causes get their counters once a job first stands still, so that a healthy node has fewer series.
_COUNTED_FROM_THE_START = (*HALTED_STATES, Kind.MISMATCH.row.label, Kind.CYCLE.row.label, NO_KNOWN_CAUSE)


class Incident(NamedTuple):
    event: Literal["stall_opened", "stall_closed"]
    at: float
    job: JobView  # as it stood when the evidence was best
    seconds: float
    gpu_seconds: float
    outcome: Literal["recovered", "ended", "lost_sight"] | None = None


@dataclass(slots=True)
class _Watch:
    job: JobView
    noticed: float
    began: float
    counted_until: float
    stalled_at: float = 0.0
    gpu_seconds: float = 0.0
    is_open: bool = False
    is_ending: bool = False
    moved_at: float | None = None  # Unix time of the first progress after the stall


class Incidents:
    def __init__(self) -> None:
        self.gpu_seconds: dict[tuple[str, str], float] = {}
        self._watches: dict[JobKey, _Watch] = {}

    def update(self, jobs: Sequence[JobView], now: Instant) -> list[Incident]:
        incidents = []
        for job in jobs:
            if job.ranks and len(self.gpu_seconds) < limits.JOBS * len(STALL_CAUSES):
                for cause in STALL_CAUSES if job.evidence.has_signs else _COUNTED_FROM_THE_START:
                    self.gpu_seconds.setdefault((job.key.namespace, str(cause)), 0.0)
            if job.is_stalled and (opened := self._follow(job, now)):
                incidents.append(opened)
        by_key = {job.key: job for job in jobs}
        for key, watch in list(self._watches.items()):
            outcome = _outcome(by_key.get(key))
            if outcome == "recovered" and _may_be_abort(watch, by_key[key]):
                continue
            if outcome and (outcome != "lost_sight" or now.mono - watch.stalled_at > 60 or not watch.is_open):
                del self._watches[key]
                if watch.is_open:
                    seconds = watch.stalled_at - watch.began
                    incidents.append(Incident("stall_closed", now.wall, watch.job, seconds, watch.gpu_seconds, outcome))
        return incidents

    def _follow(self, job: JobView, now: Instant) -> Incident | None:
        began = now.mono - (now.wall - job.stalled_since)
        watch = self._watches.setdefault(job.key, _Watch(job, now.mono, began, began))
        watch.stalled_at, watch.moved_at = now.mono, None
        # Once the job is being ended, its ranks leave their waits and exit in an order that means nothing.
        watch.is_ending |= watch.is_open and _gone(job) > _gone(watch.job)
        if not watch.is_ending and _knows_better(job, watch):
            watch.job = job
        was_open = watch.is_open
        if not was_open and any(rank.state in _UNSETTLED for rank in job.ranks) and now.mono - watch.noticed < _SETTLE:
            return None
        watch.is_open = True
        lost = len(job.ranks) * (now.mono - watch.counted_until)
        watch.counted_until = now.mono
        watch.gpu_seconds += lost
        cause = (watch.job if watch.is_ending else job).verdict.stall_cause
        if (job.key.namespace, cause) in self.gpu_seconds:
            self.gpu_seconds[job.key.namespace, cause] += lost
        if was_open:
            return None
        return Incident("stall_opened", now.wall, job, now.mono - watch.began, watch.gpu_seconds)


def _gone(job: JobView) -> int:
    return sum(rank.state in GONE_STATES for rank in job.ranks)


def _knows_better(job: JobView, watch: _Watch) -> bool:
    if not watch.job.verdict.names_something:
        return True
    # A signal's handler takes a victim out of its wait before any rank has gone.
    victims = {rank.rank for rank in watch.job.ranks if rank.state is RankState.WAITING}
    freed = {rank.rank for rank in job.ranks if rank.state is not RankState.WAITING} & victims
    return job.verdict.names_something and freed.isdisjoint(job.verdict.suspects)


def _outcome(job: JobView | None) -> Literal["recovered", "ended", "lost_sight"] | None:
    if job and (job.is_stalled or job.verdict.excuse):
        return None
    states = {rank.state for rank in job.ranks} if job else set()
    if RankState.UNKNOWN in states and RankState.RUNNING not in states:
        return "lost_sight"
    return "recovered" if RankState.RUNNING in states and states.isdisjoint(GONE_STATES) else "ended"


def _may_be_abort(watch: _Watch, job: JobView) -> bool:
    """Whether the progress may be only that of ranks which give up, and so move their counters once more."""
    moved = max(rank.last_progress or 0 for rank in job.ranks)
    watch.moved_at = watch.moved_at or moved
    since, timeout = watch.job.stalled_since, shortest_timeout(watch.job.waiters)
    # A timeout runs from the enqueue, which can be a little before the last progress.
    is_overdue = timeout is not None and watch.moved_at - since >= 0.8 * timeout
    has_failed = max(job.log.failed_at or 0, job.log.last_timeout_at or 0) > since
    return (is_overdue or has_failed) and moved - watch.moved_at < _OUTLIVES_ABORT
