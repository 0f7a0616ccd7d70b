"""One budget for all that the node keeps from logs. Past it the largest job loses detail, and keeps its counts."""

from collections.abc import Iterable, Iterator

from nccl_exporter import limits
from nccl_exporter.events.base import Dropped
from nccl_exporter.state.job import Job

# A job is cut well below its size, so that one which is still growing is not cut at every turn.
_SHARE_KEPT = 1 / 16


def keep_within_budget(jobs: Iterable[Job]) -> Iterator[Dropped]:
    sizes = [(job.log.size, job) for job in jobs if job.log_events]
    excess = sum(size for size, _ in sizes) - limits.LOG_DETAILS
    if excess <= 0:
        return
    for size, job in sorted(sizes, key=lambda each: -each[0]):
        job.cut_log(min(int(size * _SHARE_KEPT), limits.LISTED_RANKS))
        freed = size - job.log.size
        yield Dropped("state", "memory_budget", freed, f"details from the logs of job {job.key.name}")
        if (excess := excess - freed) <= 0:
            return
