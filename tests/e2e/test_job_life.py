"""One real job through the things that happen to jobs, watched with the probe, without it, and by its folder."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from lab.daemon import EXPORTER, LIVE_COLLECTORS, Daemon
from lab.drills import check, observe, suspects, wait_until_running
from lab.jobs import Job
from lab.servers import fetch

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def life(tmp_path_factory):
    """The tests take this job in turn, and each leaves it running."""
    folder, shared = tmp_path_factory.mktemp("life"), tmp_path_factory.mktemp("probes")
    with ExitStack() as stack:
        pinned = "--stall.max=10s"
        daemon = stack.enter_context(Daemon(pinned, collectors=LIVE_COLLECTORS))
        passive = stack.enter_context(Daemon(pinned, collectors=("logs", "processes", "stacks")))
        minimal = stack.enter_context(Daemon(pinned, f"--probe.dir={shared}", collectors=("probe",)))
        job = Job(
            folder,
            "--start-delay=13",
            "--slow-starter=-1",  # A rank that alone is this late holds the others up, and is rightly named.
            "--late-rank=1",
            "--pace=0.02",
            launcher=("--max-restarts=1",),
            env={"NCCL_EXPORTER_PROBE_DIR": str(shared)},
        )
        stack.enter_context(job)
        yield SimpleNamespace(job=job, daemon=daemon, passive=passive, minimal=minimal, shared=shared)


def states_seen(life, until):
    """Every state that the ranks pass through; nobody may be named meanwhile."""
    seen = set()

    def note(metrics):
        seen.update(metrics.states(life.job.name).values())
        assert not suspects(metrics, life.job)
        return until(metrics)

    life.daemon.wait_for(note, "the phase to end", timeout=240)
    return seen


def all_are(state, job):
    return lambda metrics: list(metrics.states(job.name).values()) == [state] * 4


def test_a_slow_start_is_no_stall(life):
    assert states_seen(life, all_are("running", life.job)) == {"starting", "running"}


def test_sequence_numbers_steps_and_latency_rise(life):
    name = life.job.name
    first = life.daemon.wait_for(
        lambda m: (
            m.select("nccl_collective_duration_seconds_count", training_job=name, op="all_reduce", method="host_poll")
            and len(m.by("rank", "nccl_last_completed_seqnum", training_job=name, group="0")) == 4
            and m.value("nccl_training_step", training_job=name)
        ),
        "numbers, a step and a latency",
    )

    def rose(metric, metrics, **labels):
        return metrics.value(metric, training_job=name, **labels) > first.value(metric, training_job=name, **labels)

    life.daemon.wait_for(
        lambda m: rose("nccl_last_completed_seqnum", m, rank="3", group="0") and rose("nccl_training_step", m), "a rise"
    )
    assert first.by("basis", "nccl_rank_info", training_job=name).keys() == {"probe"}
    assert life.passive.scrape().by("basis", "nccl_rank_info", training_job=name).keys() == {"passive"}


def test_the_late_rank_spends_the_least_time_in_communication(life):
    def seconds(metrics):
        return metrics.by("rank", "nccl_rank_communication_seconds_total", training_job=life.job.name)

    before = seconds(life.daemon.scrape())
    after = seconds(life.daemon.wait_for(lambda m: seconds(m)["0"] - before["0"] > 25, "waiting time", timeout=120))
    spent = {rank: after[rank] - before[rank] for rank in after}
    assert min(spent, key=spent.get) == "1"


def test_a_hang_is_found_at_every_level_and_again_after_a_restart(life):
    job = life.job
    for daemon in (life.passive, life.minimal):
        wait_until_running(daemon, job)
    began = job.inject("sleep", 2)
    for daemon in (life.daemon, life.passive, life.minimal):
        check(observe(daemon, job, "sleep", 2, began), "sleep")
    with Daemon(collectors=LIVE_COLLECTORS) as restarted:
        check(observe(restarted, job, "sleep", 2, time.time()), "sleep")
    status = subprocess.run(
        [EXPORTER, "status", f"--web.listen-address=127.0.0.1:{life.daemon.port}"], capture_output=True, text=True
    )
    assert "rank 2 is stuck at train.py:" in status.stdout
    assert "rank 2 is stuck at train.py:" in fetch(life.daemon.url)
    job.release()
    wait_until_running(life.daemon, job)


def test_victims_that_hold_the_gil_or_are_stopped_are_not_named(life):
    job = life.job
    check(observe(life.daemon, job, "lock", 3, job.inject("lock", 3)), "lock")
    (job.control / "hold-gil.0").write_text("12")
    os.kill(job.pid(1), signal.SIGSTOP)
    deadline = time.monotonic() + 9
    while time.monotonic() < deadline:
        metrics = life.daemon.scrape()
        assert suspects(metrics, job) == {3}
        time.sleep(0.5)
    assert metrics.states(job.name) == {0: "waiting", 1: "unresponsive", 2: "waiting", 3: "stuck"}
    job.release()
    wait_until_running(life.daemon, job)


def test_each_of_those_stalls_was_one_incident(life):
    life.daemon.wait_for(lambda _: len(life.daemon.incidents(life.job.name)) >= 4, "the records")
    records = life.daemon.incidents(life.job.name)
    assert [(r["event"], r["suspect_ranks"], r["outcome"]) for r in records] == [
        ("stall_opened", [2], None),
        ("stall_closed", [2], "recovered"),
        ("stall_opened", [3], None),
        ("stall_closed", [3], "recovered"),
    ]
    assert [stack["ranks"] for stack in records[0]["stacks"]] == [[2], [0, 1, 3]]


def test_an_idle_server_has_no_suspect(life):
    life.job.inject("sleep", 0, 1, 2, 3)
    assert "waiting" not in states_seen(life, all_are("stuck", life.job))
    life.job.release()
    wait_until_running(life.daemon, life.job)


def test_an_elastic_restart_has_no_suspect(life):
    job = life.job
    job.inject("crash", 1)
    seen = states_seen(
        life, lambda m: m.value("nccl_job_restarts_total", training_job=job.name) and all_are("running", job)(m)
    )
    assert "starting" in seen
    assert "waiting" not in seen
    assert life.daemon.scrape().value("nccl_job_restarts_total", training_job=job.name) == 1


def test_a_clean_finish_has_no_suspect_and_leaves_no_files(life):
    wait_until_running(life.minimal, life.job)
    assert life.job.finish() == 0
    assert "waiting" not in states_seen(life, all_are("exited", life.job))
    life.minimal.wait_for(all_are("exited", life.job), "the exits, by the folder")
    life.minimal.wait_for(lambda _: not os.listdir(life.shared), "the files of the killed ranks to be swept")
    assert life.daemon.scrape().value("nccl_job_live_ranks", training_job=life.job.name) == 0
