"""Two real daemons each read one node's log of many failed jobs. The page must say what `analyze` says of both logs."""

import contextlib
import itertools
import json
import re
import tempfile
import time
from datetime import UTC, datetime

import pytest

from lab.daemon import Daemon
from lab.log_lines import OOM, REMOTE_ERROR, as_cri, failed, raised, timeouts
from lab.prometheus import Prometheus, tuned_rules
from lab.servers import wait_until
from nccl_exporter.cli import main

FAULTS = {
    "gpu_fault": lambda rank: raised("RuntimeError: CUDA error: uncorrectable ECC error encountered", rank),
    "host_oom": lambda rank: raised("MemoryError", rank),
    "cuda_oom": lambda rank: raised(OOM, rank),
    "cuda_error": lambda rank: raised("RuntimeError: CUDA error: an illegal memory access was encountered", rank),
    "process_killed": lambda rank: failed(rank % 8, -9, rank=rank),
    "application_error": lambda rank: raised("ValueError: bad sample", rank),
    "lost_peer": lambda rank: raised(f"torch.distributed.DistBackendError: NCCL error\n{REMOTE_ERROR}", rank),
    "timeout": lambda rank: timeouts(rank, rank + 1),
    "terminated": lambda _: "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-05-20T10:00:00 ***\n",
}
# Each job's lines, as (node, seconds after its first line, text).
JOBS = {
    f"{first}-{gap}s-{second}": [("a", 0, FAULTS[first](1)), ("b", gap, FAULTS[second](9))]
    for first, second in itertools.permutations(FAULTS, 2)
    for gap in (2, 600)
    if gap == 600 or first < second
} | {
    "siblings-time-out-last": [
        ("a", 0, FAULTS["application_error"](1)),
        ("b", 600, timeouts(8, 9)),
        ("a", 620, timeouts(0, 2)),
    ],
    "hung-rank-killed-in-teardown": [
        ("b", 0, timeouts(8, 9)),
        ("a", 30, FAULTS["process_killed"](1)),
        ("b", 60, failed(0, -6, rank=8)),
    ],
    "victim-only-aborts": [("b", 0, timeouts(8, 9)), ("a", 1, failed(1, -6, rank=1))],
    "fault-of-hours-ago": [("a", -4 * 3600, raised(OOM, 1)), ("b", 0, timeouts(8, 9))],
}


def analyze(paths):
    """Less the ranks that a timeout blames for their silence, which no single node can tell."""
    with tempfile.TemporaryFile("w+") as output, contextlib.redirect_stdout(output):
        main(["analyze", "--format=json", *map(str, paths)])
        output.seek(0)
        report = json.load(output)
    return report["cause"], [] if report["cause"] == "collective_timeout" else report["suspect_ranks"]


def read_page(description):
    named = re.search(r"Suspect ranks: (.*)\.", description)
    cause = re.search(r"Cause in the logs: (\w+)\.", description)
    return cause and cause[1], [int(rank) for rank in named[1].split(", ")] if named else []


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder, began = tmp_path_factory.mktemp("logs"), time.time() - 700
    for job, lines in JOBS.items():
        for node, after, text in lines:
            (folder / node).mkdir(exist_ok=True)
            stamp = datetime.fromtimestamp(began + after, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            with (folder / node / f"{job}.log").open("ab") as log:
                log.write(as_cri(f"[rank{1 if node == 'a' else 9}]: started\n{text}", stamp=stamp))
    return folder


@pytest.fixture(scope="module")
def prometheus(logs, tmp_path_factory):
    rules = tuned_rules(tmp_path_factory.mktemp("rules"), speed=10, log_event_seconds=3600)
    with Daemon("--logs", logs / "a") as a, Daemon("--logs", logs / "b") as b:
        for daemon in (a, b):
            daemon.wait_for(lambda m: len(m.select("nccl_last_failure_timestamp_seconds")) == len(JOBS), "every log")
        # With no scheduler, a job is named after its log's path, which differs between the two nodes.
        one_name = {"source_labels": ["training_job"], "regex": r".*/(.*)\.log", "target_label": "training_job"}
        targets = [{"targets": [f"127.0.0.1:{daemon.port}" for daemon in (a, b)]}]
        scrape = {"job_name": "nccl-exporter", "static_configs": targets, "metric_relabel_configs": [one_name]}
        with Prometheus(rules=rules, config={"scrape_configs": [scrape]}) as prometheus:
            wait_until(lambda: prometheus.query("count(count_over_time(up[1m]) >= 5) == 2"), "rules on both nodes")
            assert prometheus.rule_errors() == {}
            yield prometheus


@pytest.fixture(scope="module")
def analyzed(logs):
    return {job: analyze(logs.glob(f"*/{job}.log")) for job in JOBS}


def test_the_timeout_page_gives_the_cause_and_the_rank_that_analyze_gives(prometheus, analyzed):
    pages = {
        alert["labels"]["training_job"]: read_page(alert["annotations"]["description"])
        for alert in prometheus.alerts("NcclWatchdogTimeout")
    }
    timed_out = [job for job, lines in JOBS.items() if any("Watchdog caught" in text for *_, text in lines)]
    assert pages["cuda_oom-600s-timeout"] == ("cuda_oom", [1])
    assert pages == {job: analyzed[job] for job in timed_out}


def test_the_recorded_root_cause_is_that_of_analyze_for_any_two_faults(prometheus, analyzed):
    recorded = {
        labels["training_job"]: (labels["cause"], [])
        for labels, _ in prometheus.query("nccl_job:root_cause:timestamp_seconds")
    }
    for labels, _ in prometheus.query("nccl_rank:root_suspect:info"):
        recorded[labels["training_job"]][1].append(int(labels["rank"]))
    assert recorded == analyzed
