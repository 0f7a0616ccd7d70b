"""One budget for the node's optional series. Past it the largest job loses them, and keeps its counts and its page."""

from collections.abc import Sequence

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.live.snapshot import JobView
from nccl_exporter.state.latency import BUCKET_BOUNDS


def within_series_budget(jobs: Sequence[JobView]) -> tuple[JobView, ...]:
    sizes = {job.key: _optional_series(job) for job in jobs}
    excess, cut = sum(sizes.values()) - limits.OPTIONAL_SERIES, set()
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        if excess <= 0:
            break
        cut.add(key)
        excess -= sizes[key]
    return tuple(_without_detail(job) if job.key in cut else job for job in jobs)


def _optional_series(job: JobView) -> int:
    log = job.log
    positions = len(log.positions) + sum(len(rank.groups) for rank in job.ranks)
    logged = 2 * len(log.ranks) + len(log.exit_codes)
    return 2 * positions + logged + len(job.durations) * (len(BUCKET_BOUNDS) + 3) + len(job.bus_bandwidth)


def _without_detail(job: JobView) -> JobView:
    log = job.log
    kept = {*(rank.rank for rank in job.ranks), *(log.failure.suspects if log.failure else ())}
    timeouts: dict[int | None, int] = {rank: count for rank, count in log.timeouts.items() if rank in kept}
    if others := sum(log.timeouts.values()) - sum(timeouts.values()):
        timeouts[None] = others
    # The rules ask whether any rank has exited with an error.
    kept.update(sorted(log.exit_codes)[:1])
    exit_codes = {rank: code for rank, code in log.exit_codes.items() if rank in kept}
    log = replace(log, ranks=log.ranks & kept, timeouts=timeouts, positions={}, exit_codes=exit_codes)
    return replace(job, log=log, durations={}, bus_bandwidth={}, is_abridged=True)
