"""Reads a period's GPU time from the series that goodput.rules.yml records."""

import asyncio
import math
from collections import defaultdict

from nccl_exporter.events.base import JobKey
from nccl_exporter.goodput.phases import GPU_SECONDS, HAPPENINGS, HEARTBEAT, Phase
from nccl_exporter.goodput.totals import Period, total_of, worst_first
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.prometheus import Prometheus, selector

# The nodes still claim what happened this long ago, so a shorter gap in Prometheus loses nothing.
_CAUGHT_UP = 900
_Sums = defaultdict[JobKey, dict[str, float]]


async def read_period(prometheus: Prometheus, seconds: float, cluster: str | None) -> Period:
    now = await prometheus.time()
    window, heartbeat = f"[{math.ceil(seconds)}s]", selector(HEARTBEAT, cluster=cluster)

    async def sums(label: str, *selectors: str) -> _Sums:
        queries = (
            f"sum by (training_namespace, training_job, {label}) (sum_over_time({each}{window}))" for each in selectors
        )
        found: _Sums = defaultdict(dict)
        for answer in await asyncio.gather(*(prometheus.values(query, at=now) for query in queries)):
            for labels, value in answer:
                found[JobKey(labels["training_namespace"], labels["training_job"])][labels[label]] = value
        return found

    first = await prometheus.values(f"min(min_over_time({heartbeat}{window}))", at=now)
    if not first:
        of_what = "that period" if cluster is None else f"cluster {cluster!r} in that period"
        raise InputError(
            f"this Prometheus holds no account of {of_what}. Has it goodput.rules.yml, and nodes to scrape?"
        )
    covered = max(now - first[0][1], 0)  # The clock of whatever evaluates the rules may be ahead.
    turns = f"max(count_over_time({heartbeat}[{_CAUGHT_UP}s]))"
    windows, gpu_seconds, happenings = await asyncio.gather(
        prometheus.values(f"count_over_time({turns}[{math.ceil(covered) + 1}s:{_CAUGHT_UP}s])", at=now),
        # Prometheus gives each query one core.
        sums("phase", *(selector(GPU_SECONDS, cluster=cluster, phase=phase) for phase in Phase)),
        sums("event", selector(HAPPENINGS, cluster=cluster)),
    )
    missing = max(covered // _CAUGHT_UP - sum(count for _, count in windows), 0) * _CAUGHT_UP
    jobs = worst_first(total_of(key, phases, happenings[key]) for key, phases in gpu_seconds.items())
    return Period(seconds, covered, missing, jobs)
