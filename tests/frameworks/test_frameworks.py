"""Each framework's job trains, evaluates, saves and uploads, hangs twice, and finishes."""

import json
import re
import time

import pytest

from lab.daemon import LIVE_COLLECTORS, Daemon
from lab.frameworks import COMMANDS, SCRIPTS, FrameworkJob
from lab.prometheus import Prometheus
from lab.servers import fetch, sink, wait_until
from lab.toolchain import require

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
