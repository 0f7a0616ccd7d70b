"""The samples of one job and its ranks."""

from collections.abc import Iterator
from itertools import accumulate

from nccl_exporter.blame import RankEvidence
from nccl_exporter.events.positions import Position
from nccl_exporter.events.ranks import GONE_STATES, Basis, RankState
from nccl_exporter.live.snapshot import JobView
from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics import goodput, pace
from nccl_exporter.outputs.metrics.base import Buckets, Sample
from nccl_exporter.state.latency import BUCKET_BOUNDS
from nccl_exporter.text import printable

_BOUND_LABELS = (*map(repr, BUCKET_BOUNDS), "+Inf")


def samples(job: JobView, node: str, *, groups: bool = True) -> Iterator[Sample]:
    yield from _job(job, node)
    for rank in job.ranks:
        yield from _rank(job, rank, node)
    yield from _logged(job, node)
    yield from _training(job)
    yield from pace.samples(job, node)
    yield from goodput.samples(job, node)
    if groups and not job.is_abridged:
        yield from _seqnums(job)


def _job(job: JobView, node: str) -> Iterator[Sample]:
    here = (*job.key, node)
    yield m.WORLD_SIZE, job.key, job.evidence.world_size or None
    yield m.JOB_PAGING, here, job.paging
    yield m.JOB_INFO, (*here, job.owner, job.queue), 1 if job.owner or job.queue else None
    yield m.MIXED_WORLDS, here, job.evidence.mixes_worlds or None
    yield m.JOB_UNWATCHED, (*here, job.blindness or ""), 1 if job.blindness else None
    for torch, reason in job.unreadable_recorders:
        yield m.RECORDER_UNREADABLE, (*here, torch, reason), 1
    yield m.QUOTED_TIMEOUTS, here, job.only_quotes or None
    yield m.REPLAYED_FAILURE, here, job.log.last_timeout_at or job.log.failed_at if job.only_replays else None
    for transport in job.transports:
        yield m.TRANSPORT, (*here, transport), 1
    for labels, histogram in sorted(job.durations.items()):
        cumulative: list[tuple[str, float]] = list(zip(_BOUND_LABELS, accumulate(histogram.counts), strict=True))
        yield m.DURATION, (*job.key, *labels), Buckets(cumulative, histogram.total)
    for op_and_size, bandwidth in sorted(job.bus_bandwidth.items()):
        yield m.BUS_BANDWIDTH, (*job.key, *op_and_size), bandwidth
    if job.ranks:
        for state, count in job.evidence.states.items():
            yield m.JOB_RANKS, (*here, state.value), count
        yield m.JOB_LIVE_RANKS, here, sum(rank.state not in GONE_STATES for rank in job.ranks)
        yield m.JOB_START, here, max(rank.attempt_began for rank in job.ranks)
        yield m.JOB_SURELY_MOVED, here, job.evidence.surely_moved_at
        yield m.JOB_UNJOINED, here, job.evidence.world_size if all(rank.never_joined for rank in job.ranks) else None
        yield m.JOB_LAST_PROGRESS, here, max((r.last_progress for r in job.ranks if r.last_progress), default=None)
        yield m.JOB_INTERRUPTED, here, job.was_interrupted or None
        yield m.JOB_RESTARTS, here, job.restarts
        yield m.STALL_THRESHOLD, here, job.threshold


def _rank(job: JobView, rank: RankEvidence, node: str) -> Iterator[Sample]:
    labels = (*job.key, str(rank.rank))
    local_rank = "" if rank.local_rank is None else str(rank.local_rank)
    yield m.RANK_INFO, (*labels, node, rank.pod, local_rank, rank.gpu_uuid, rank.backend, rank.basis), 1
    for state in RankState:
        yield m.RANK_STATE, (*labels, state.value), state is rank.state
    yield m.RANK_START, labels, rank.started
    yield m.RANK_LAST_PROGRESS, labels, rank.last_progress
    yield m.RANK_EXIT, (*labels, node), rank.exit.at if rank.exit else None
    yield m.RANK_COMM_WAIT, labels, rank.communication_seconds
    yield m.RANK_FEEDING, labels, rank.feeding_seconds or None


def _logged(job: JobView, node: str) -> Iterator[Sample]:
    log = job.log
    in_sight = {rank.rank for rank in job.ranks}
    # Beside ranks in sight, the others in a log are on other nodes, whose daemons say where.
    if not in_sight:
        for rank in sorted(log.ranks):
            yield m.RANK_INFO, (*job.key, str(rank), node, job.log_pod, "", "", "", Basis.PASSIVE), 1
    for rank in sorted(in_sight | log.ranks | {rank for rank in log.timeouts if rank is not None}):
        yield m.TIMEOUTS, (*job.key, str(rank)), log.timeouts.get(rank, 0)
    yield m.TIMEOUTS, (*job.key, ""), log.timeouts.get(None)
    codes = {**log.exit_codes, **{rank.rank: rank.exit.code if rank.exit else None for rank in job.ranks}}
    for rank, code in sorted(codes.items()):
        yield m.RANK_EXIT_CODE, (*job.key, str(rank)), code
    yield m.LAST_TIMEOUT, job.key, log.last_timeout_at
    for link in log.failed_links:
        yield m.FAILED_LINK, (*job.key, node, link.peer, link.adapter), log.failed_at
    if failure := log.failure:
        yield m.LAST_FAILURE, (*job.key, failure.cause), failure.at
        for rank in failure.suspects:
            yield m.FAILURE_SUSPECT, (*job.key, str(rank), failure.cause), 1


def _training(job: JobView) -> Iterator[Sample]:
    training = job.training
    yield m.STEP, job.key, training.step
    yield m.STEP_TARGET, job.key, training.total
    yield m.STEP_DURATION, job.key, training.step_seconds
    yield m.LOSS, job.key, training.loss
    yield m.THROUGHPUT, (*job.key, training.throughput_unit), training.throughput
    yield m.NONFINITE_LOSSES, job.key, training.nonfinite_losses
    yield m.LAST_NONFINITE_LOSS, job.key, training.last_nonfinite_at


def _seqnums(job: JobView) -> Iterator[Sample]:
    probed = {rank.rank for rank in job.ranks if rank.groups}
    positions = {key: position for key, position in job.log.positions.items() if key[0] not in probed}
    for each in job.ranks:
        positions |= {(each.rank, group.name): Position(group.enqueued, group.completed) for group in each.groups}
    for rank, group in sorted(positions):
        labels = (*job.key, str(rank), printable(group))
        yield m.LAST_ENQUEUED, labels, positions[rank, group].enqueued
        yield m.LAST_COMPLETED, labels, positions[rank, group].completed
