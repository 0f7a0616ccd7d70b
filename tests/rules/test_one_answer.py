"""The same incidents go to `analyze`, `inspect`, the responder and the rules, and all four must give one answer.

Failures are logs, which two real daemons read. Hangs are simulated, and the rules run on them in promtool.
"""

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
from lab.responder import Responder, delivery
from lab.servers import wait_until
from lab.simulation import aftermath
from lab.simulation.faults import HARMLESS, KINDS
from lab.simulation.incidents import undisturbed_seeds
from lab.simulation.inspected import whole
from lab.simulation.replay import replay
from nccl_exporter.blame import Kind
from nccl_exporter.cli import main
from nccl_exporter.sources.bundles import write_bundle
from rules.suspects import ACCUSED
from tests.support.responding import responding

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


def run(*words):
    with tempfile.TemporaryFile("w+") as output, contextlib.redirect_stdout(output):
        main([*map(str, words), "--format=json"])
        output.seek(0)
        return json.load(output)


def answer(report):
    return report["cause"], report["suspect_ranks"]


def read_page(description):
    named = re.search(r"Suspect ranks: (.*)\.", description)
    cause = re.search(r"Cause in the logs: (\w+)\.", description)
    return cause and cause[1], [int(rank) for rank in named[1].split(", ")] if named else []


def pod_of(job):
    """With no scheduler to ask, a job is named after its pod, so both nodes' pods get one name."""
    return job.replace("_", ".")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder, began = tmp_path_factory.mktemp("logs"), time.time() - 700
    for number, (job, lines) in enumerate(JOBS.items()):
        for node, after, text in lines:
            path = folder / node / "pods" / f"research_{pod_of(job)}_{node}{number:031x}" / "main" / "0.log"
            path.parent.mkdir(parents=True, exist_ok=True)
            stamp = datetime.fromtimestamp(began + after, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            with path.open("ab") as log:
                log.write(as_cri(f"{node}:7:7 [0] NCCL INFO Using network IB\n{text}", stamp=stamp))
    return folder


@pytest.fixture(scope="module")
def nodes(logs):
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(Daemon("--logs", logs / name / "pods", "--node.name", name)) for name in "ab"]
        for daemon in daemons:
            daemon.wait_for(lambda m: len(m.select("nccl_last_failure_timestamp_seconds")) == len(JOBS), "every log")
        yield [f"127.0.0.1:{daemon.port}" for daemon in daemons]


@pytest.fixture(scope="module")
def prometheus(nodes, tmp_path_factory):
    rules = tuned_rules(tmp_path_factory.mktemp("rules"), speed=10, log_event_seconds=3600)
    with Prometheus(nodes, rules=rules) as prometheus:
        wait_until(lambda: prometheus.query("count(count_over_time(up[1m]) >= 5) == 2"), "rules on both nodes")
        assert prometheus.rule_errors() == {}
        yield prometheus


@pytest.fixture(scope="module")
def analyzed(logs):
    """Less the ranks that a timeout blames for their silence, which no single node can tell."""
    answers = {pod: answer(run("analyze", *logs.glob(f"*/pods/research_{pod}_*/main/0.log"))) for pod in map(pod_of, JOBS)}  # fmt: skip
    return {job: (cause, [] if cause == "collective_timeout" else ranks) for job, (cause, ranks) in answers.items()}


def test_the_timeout_page_gives_the_cause_and_the_rank_that_analyze_gives(prometheus, analyzed):
    pages = {
        alert["labels"]["training_job"]: read_page(alert["annotations"]["description"])
        for alert in prometheus.alerts("NcclWatchdogTimeout")
    }
    timed_out = [pod_of(job) for job, lines in JOBS.items() if any("Watchdog caught" in text for *_, text in lines)]
    assert pages["cuda.oom-600s-timeout"] == ("cuda_oom", [1])
    assert pages == {job: analyzed[job] for job in timed_out}


def test_for_any_two_faults_the_rules_answer_as_analyze_does(prometheus, analyzed):
    recorded = {
        labels["training_job"]: (labels["cause"], [])
        for labels, _ in prometheus.query("nccl_job:root_cause:timestamp_seconds")
    }
    for labels, _ in prometheus.query("nccl_rank:root_suspect:info"):
        recorded[labels["training_job"]][1].append(int(labels["rank"]))
    assert recorded == analyzed


def test_for_any_two_faults_inspect_answers_as_analyze_does(nodes, analyzed):
    inspected = {job: answer(run("inspect", "--nodes", ",".join(nodes), job)) for job in analyzed}
    assert {job: (found, analyzed[job]) for job, found in inspected.items() if found != analyzed[job]} == {}


def test_for_any_two_faults_the_responder_stores_what_analyze_says(prometheus, analyzed, tmp_path):
    with Responder(prometheus.url, tmp_path) as responder:
        assert responder.post(delivery(*analyzed, alertname="NcclJobFailed"))[0] == 200
        stored = {each["training_job"]: answer(each) for each in responder.incidents()}
    # A job that somebody stopped is no incident.
    assert stored == {job: found for job, found in analyzed.items() if found[0] != "terminated"}


HANGS = [(fault, seed) for fault in KINDS if fault not in HARMLESS for seed in undisturbed_seeds(fault, 1)]
# Every known difference from `inspect`, by who differs, and on which incident or cause of a stall.
EXCEPTIONS = {
    # Prometheus has lost the node, while `inspect` may only be unable to reach it.
    ("page", "node_lost"): {"fault": "infrastructure"},
    ("page", "node_lost_and_peer_crashes"): {"fault": "infrastructure"},
    # The launcher's line about the signal comes after the bundle was saved.
    ("analyze", "exited"): {"cause": "process_killed"},
}


@pytest.fixture(scope="module")
def outcomes():
    seeds = [seed for _, seed in HANGS]
    return dict(zip(seeds, replay(seeds), strict=True))


@pytest.mark.parametrize(("fault", "seed"), HANGS)
def test_every_kind_of_hang_gets_one_answer(outcomes, fault, seed, tmp_path):
    page, job = outcomes[seed].last_word, outcomes[seed].incident.job
    write_bundle(whole(job, [node for node in job.nodes if node.reachable]).bundle, str(tmp_path / "bundle.json"))
    for node, text in aftermath.logs_of(job).items():
        (tmp_path / f"{node}.log").write_text(text)
    inspected = run("inspect", "--bundle", tmp_path / "bundle.json")
    analyzed = run("analyze", tmp_path / "bundle.json", *tmp_path.glob("*.log"))
    with responding(job, tmp_path) as scene:
        scene.page()
        [stored] = scene.incidents

    ranks, nodes = inspected["suspect_ranks"], inspected["suspect_nodes"]
    assert (list(stored.suspect_ranks), list(stored.suspect_nodes)) == (ranks, nodes)
    expected = {"suspect_ranks": ranks, "suspect_nodes": nodes, "cause": inspected["cause"]}
    assert {key: analyzed[key] for key in expected} == expected | EXCEPTIONS.get(("analyze", stored.cause), {})
    expected = {"ranks": ranks, "nodes": nodes, "cause": stored.cause, "fault": inspected["fault"]}
    assert page == expected | EXCEPTIONS.get(("page", fault), {})


def test_those_hangs_cover_every_kind_that_the_rules_know(outcomes):
    kinds = {whole(each.incident.job).verdict.kind for each in outcomes.values()}
    assert kinds == {*ACCUSED, Kind.CYCLE, Kind.NONE}
