"""Decides one rank's state."""

from typing import NamedTuple

from nccl_exporter.events.gpus import GpuReading
from nccl_exporter.events.probe import Stack
from nccl_exporter.events.ranks import Activity, RankState
from nccl_exporter.live.stack_reading import blocked_on
from nccl_exporter.state.rank import Rank

_BLIND_AFTER = 8.0
_NEXT_STACK_WITHIN = 6.0
_WORKING_GPU = 0.3
_UNINTERRUPTIBLE_FOR = 5.0
# On most nodes of a job no rank logs steps, and that is no sign of a slow start.
_PASSIVE_START_UP = 300.0


class Situation(NamedTuple):
    """What a rank's state depends on, apart from the rank itself. Times are monotonic."""

    now: float
    age: float
    progress: float | None
    all_moved: float | None  # the earliest last progress of the job's ranks here, where two or more report theirs
    threshold: float
    gpu: GpuReading | None
    own_utilization: float  # of its GPU since it fell quiet; 0 where that is not known, or others use the GPU too
    terminating: bool
    logs_work: bool


def current_stack(rank: Rank, now: float) -> Stack | None:
    """The probe's own, or else py-spy's, unless the main thread has since settled somewhere else."""
    if rank.record and rank.record.stack and rank.probe_is_fresh(now):
        return rank.record.stack
    # A wait with a timeout wakes now and then. Its stack holds while the next is being taken.
    if rank.spied and (not has_moved_on(rank) or now - (rank.signs.parked_since or 0) < _NEXT_STACK_WITHIN):
        return rank.spied.stack
    return None


def has_moved_on(rank: Rank) -> bool:
    return rank.spied is None or rank.spied.at < (rank.signs.parked_since or 0) - 1


def decide(rank: Rank, at: Situation) -> RankState:
    if at.terminating:
        return RankState.TERMINATING
    if rank.ended:
        return RankState.EXITED
    if at.now - rank.seen_at > _BLIND_AFTER or (rank.record is None and rank.process.pid is None):
        return RankState.UNKNOWN
    if at.progress is None:
        return RankState.STARTING if rank.record or at.age < _PASSIVE_START_UP else RankState.UNKNOWN
    if at.now - at.progress <= at.threshold:
        return RankState.RUNNING
    if rank.run_state == "T":
        suspended = rank.process.slurm_id and rank.signs.activity and rank.signs.activity.launcher_stopped
        return RankState.TERMINATING if suspended else RankState.UNRESPONSIVE
    if at.gpu and at.gpu.lost:
        return RankState.UNRESPONSIVE
    if rank.record is None and not at.logs_work:
        return RankState.UNKNOWN
    return RankState.WAITING if rank.blocked else _by_host(rank, at)


def _has_nothing_pending(rank: Rank) -> bool:
    return rank.has_seqnums and rank.record is not None and rank.record.stack is not None and not rank.blocked


def gpu_works_unrecorded(rank: Rank, at: Situation) -> bool:
    stack = rank.record and rank.record.stack
    is_idle_on_nccl = rank.backend == "nccl" and _has_nothing_pending(rank) and not (stack and stack.launching)
    return is_idle_on_nccl and at.own_utilization >= _WORKING_GPU


def _activity(rank: Rank, stack: Stack | None) -> Activity | None:
    """Until a stack has shown which thread trains, the looks are at the main thread, which may only sleep or join."""
    activity = rank.signs.activity
    return None if stack and activity and activity.thread != stack.thread else activity


def main_call(rank: Rank, stack: Stack) -> str:
    activity = _activity(rank, stack)
    return activity.main_call if activity else "unknown"


def _by_host(rank: Rank, at: Situation) -> RankState:
    stack = current_stack(rank, at.now)
    working = rank.signs.working(at.now)
    activity = _activity(rank, stack)
    blocked = stack and blocked_on(
        stack,
        backend=rank.backend,
        main_call=main_call(rank, stack),
        gpu_utilization=at.gpu.utilization if at.gpu else None,
        nothing_pending=_has_nothing_pending(rank),
    )
    if blocked == "communication":
        # One look at a rank that is going through collectives may well find it in one.
        # A probe with no recorder still sees that no call is begun, also where the driver's wait wakes now and then.
        is_parked = activity is not None and rank.signs.parked_since is not None
        begins_no_call = rank.probe_is_fresh(at.now) and not rank.has_seqnums
        return RankState.WAITING if is_parked or begins_no_call else RankState.UNKNOWN
    if rank.run_state == "D" and at.now - rank.run_state_since >= _UNINTERRUPTIBLE_FOR and not working:
        return RankState.UNRESPONSIVE
    if gpu_works_unrecorded(rank, at):
        return RankState.BUSY
    # Gloo's waits use no CPU, so there work speaks for itself.
    if working and (blocked == "elsewhere" or (rank.backend == "gloo" and rank.probe_is_fresh(at.now))):
        return RankState.BUSY
    return RankState.STUCK if blocked == "elsewhere" and working is False else RankState.UNKNOWN
