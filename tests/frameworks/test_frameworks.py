"""Each framework's job trains, evaluates, saves and uploads, hangs twice, and finishes."""

import json
import re
import subprocess
import time

import pytest

from lab.daemon import EXPORTER, LIVE_COLLECTORS, Daemon
from lab.frameworks import COMMANDS, SCRIPTS, FrameworkJob
from lab.prometheus import Prometheus
from lab.servers import fetch, sink, wait_until
from lab.toolchain import require
from nccl_exporter.sources.bundles import decode_bundle

pytestmark = pytest.mark.frameworks

NAMED_WITHIN = 15
# Without the probe, these give no step or no rank number.
BLIND = {"lightning": "no_steps", "ray": "no_rank_numbers"}


def line_of(hang):
    lines = (SCRIPTS / "workload.py").read_text().splitlines()
    first = next(number for number, line in enumerate(lines, 1) if f'holds("{hang}"' in line)
    return f"workload.py:({first}|{first + 1})"


def summary(daemon, job):
    jobs = json.loads(fetch(f"{daemon.url}/status"))["jobs"]
    return next((each for each in jobs if each["training_job"] == job.name), {})


def train_in_health(job, daemon, blindness):
    with sink() as port, Prometheus([f"127.0.0.1:{daemon.port}"], scrape="5s") as prometheus:
        job.wait_for("saved")
        job.wait_for_steps(25)
        (job.control / "upload").write_text(str(port))
        job.wait_for("uploaded")
        job.wait_for_steps(25)
        own = f'training_job="{job.name}"'
        assert prometheus.query(f'count_over_time(ALERTS{{{own},severity="critical"}}[1h])') == []
        assert prometheus.query(f'count_over_time(nccl_halted_info{{{own},state!="busy"}}[1h]) > 1') == []
        assert prometheus.query(f"resets(nccl_training_step{{{own}}}[1h]) > 0") == []
        reasons = [labels["reason"] for labels, _ in prometheus.query(f"nccl_job_unwatched_info{{{own}}}")]
        assert reasons == ([blindness] if blindness else [])
        assert bool(summary(daemon, job)["cannot_page"]) == bool(blindness)


def hang(job, daemon, name, place):
    """Returns the seconds until rank 1 was named at that place."""
    (job.control / name).touch()
    began = job.wait_for(f"{name}.began")
    verdict = f"rank 1 is stuck at {line_of(name)} in {re.escape(place)}$"
    wait_until(lambda: re.search(verdict, summary(daemon, job)["verdict"]), lambda: summary(daemon, job), 45)
    seconds = time.time() - began
    assert summary(daemon, job)["suspect_ranks"] == [1]
    (job.control / name).unlink()
    job.wait_for_steps(15)
    return seconds


@pytest.mark.parametrize("probe", [True, False], ids=["probe", "no-probe"])
@pytest.mark.parametrize("framework", COMMANDS)
def test_health_pages_nobody_and_a_hang_is_named_or_known_to_be_unseen(framework, probe, tmp_path):
    if framework == "mpirun":
        require("mpirun")
    blindness = None if probe else BLIND.get(framework)
    # Or the first pauses would raise the threshold for the next.
    with (
        Daemon("--stall.max=10s", collectors=LIVE_COLLECTORS) as daemon,
        FrameworkJob(framework, tmp_path, probe=probe) as job,
    ):
        train_in_health(job, daemon, blindness)
        if not blindness:
            in_step = hang(job, daemon, "hang-step", "forward")
            in_dataset = hang(job, daemon, "hang-dataset", "__getitem__ (in a DataLoader worker)")
            print(f"{job.name}: named after {in_step:.1f} s in the step, and {in_dataset:.1f} s in the dataset")
            assert not probe or max(in_step, in_dataset) <= NAMED_WITHIN
        assert job.finish() == 0, job.log[-3000:]
        assert not summary(daemon, job).get("verdict", "").startswith("failed")


@pytest.mark.parametrize("framework", ["trainer", "lightning", "deepspeed", "ray"])
def test_steps_are_counted_right_and_a_healthy_job_is_not_slow(framework, tmp_path):
    """It evaluates and saves every 20 steps, and uploads once."""
    with (
        Daemon(collectors=LIVE_COLLECTORS) as daemon,
        FrameworkJob(framework, tmp_path, probe=True) as job,
        sink() as port,
        Prometheus([f"127.0.0.1:{daemon.port}"], scrape="5s") as prometheus,
    ):
        job.wait_for_steps(400)
        (job.control / "upload").write_text(str(port))
        job.wait_for("uploaded")
        job.wait_for_steps(400)
        own = f'training_job="{job.name}"'
        [(_, slowdown)] = prometheus.query(f"max_over_time(nccl_job_slowdown_ratio{{{own}}}[1h])")
        assert slowdown < 1.2
        assert prometheus.query(f'count_over_time(ALERTS{{{own},alertname="NcclJobSlow"}}[1h])') == []
        assert prometheus.query(f"count_over_time(nccl_rank_late_info{{{own}}}[1h])") == []
        saved = subprocess.check_output([EXPORTER, "inspect", job.name, f"--nodes=127.0.0.1:{daemon.port}", "--save=-"])
        pace = decode_bundle([saved]).nodes[0].jobs[0].evidence.ranks[0].pace
        ends = [float(line) for line in (job.control / "steps.0").read_text().split()]
        # The count is of the last step in the history, whose times are in whole seconds. The job notes a step after
        # any evaluation that follows it, so the optimizer's step lies between two notes.
        assert ends[pace.steps - 2] - 0.5 <= pace.history[-1][0] <= ends[pace.steps - 1] + 0.5
        print(f"{job.name}: {pace.steps} steps counted, and a slowdown of at most {slowdown}")
