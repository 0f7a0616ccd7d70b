"""Jobs with a late host or a slow GPU, under a real Prometheus: whom the alert names, and how true the latency is."""

import pickle
import statistics
import time
from contextlib import ExitStack
from typing import NamedTuple

from lab import scenarios
from lab.daemon import LIVE_COLLECTORS, Daemon
from lab.platforms import StandIn
from lab.prometheus import Prometheus, faster, tuned_rules


class Finding(NamedTuple):
    alerted: set[int]  # at any time
    shares: dict[int, float]  # of time in communication
    latency: float | None  # the exporter's mean
    recorded_latency: float | None  # the mean of the recorder's own durations


def run(folder, names, *, seconds, speed=1):
    """The jobs run side by side for `seconds` after their faults. `speed` shortens the rules' waits."""
    with ExitStack() as stack:
        jobs = {}
        for name in names:
            platform = stack.enter_context(StandIn(folder / name))
            job = scenarios.start(scenarios.SCENARIOS[name], platform, "--save-trace", forks=True)
            jobs[name] = stack.enter_context(job)
        for job in jobs.values():
            job.wait_for_steps(scenarios.AT_STEP)
        daemon = stack.enter_context(Daemon(collectors=LIVE_COLLECTORS))
        options = {"rules": tuned_rules(folder, speed=speed), "scrape": faster("15s", min(speed, 5))}
        prometheus = stack.enter_context(Prometheus([f"127.0.0.1:{daemon.port}"], **options))
        first = daemon.wait_for(lambda m: all(len(m.states(job.name)) == 4 for job in jobs.values()), "the ranks")
        began = time.time()
        time.sleep(seconds)
        last, elapsed = daemon.scrape(), time.time() - began
        alerts = prometheus.query('count_over_time(ALERTS{alertname="NcclRankStraggling",alertstate="firing"}[1h])')
        findings = {}
        for name, job in jobs.items():
            before, after = (
                m.by("rank", "nccl_rank_communication_seconds_total", training_job=job.name) for m in (first, last)
            )
            findings[name] = Finding(
                alerted={int(labels["rank"]) for labels, _ in alerts if labels["training_job"] == job.name},
                shares={int(rank): (after[rank] - before[rank]) / elapsed for rank in after},
                latency=_mean_latency(first, last, job),
                recorded_latency=_recorded_latency(job, began) if name.endswith("-timed") else None,
            )
        return findings


def _mean_latency(first, last, job):
    def rise(suffix):
        name = f"nccl_collective_duration_seconds_{suffix}"
        before, after = (sum(sample.value for sample in m.select(name, training_job=job.name)) for m in (first, last))
        return after - before

    return rise("sum") / rise("count") if rise("count") else None


def _recorded_latency(job, since):
    job.finish()
    entries = [
        entry for path in job.control.glob("trace_rank_*") for entry in pickle.loads(path.read_bytes())["entries"]
    ]
    durations = [
        each["duration_ms"] / 1e3 for each in entries if "duration_ms" in each and each["time_created_ns"] > since * 1e9
    ]
    return statistics.fmean(durations) if durations else None
