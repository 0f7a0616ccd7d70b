"""The fault drills on NCCL, with real NVML. Four ranks share the GPUs that there are."""

import pytest
import torch

from lab import drills
from lab.daemon import Daemon
from lab.jobs import FAULT_STATES, Job

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU and a CUDA build of torch"),
]


@pytest.fixture(scope="module")
def daemon():
    with Daemon("--stall.max=10s", collectors=(*drills.LIVE_COLLECTORS, "nvml")) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def outcomes(daemon, tmp_path_factory):
    # One job at a time: ranks that wait on a shared GPU keep it busy.
    return drills.run_all(daemon, tmp_path_factory.mktemp("faults"), backend="nccl", side_by_side=1)


@pytest.mark.parametrize("kind", FAULT_STATES)
@pytest.mark.parametrize("layout", drills.LAYOUTS)
def test_the_culprit_is_named_and_the_others_wait(outcomes, layout, kind):
    drills.check(outcomes[layout, kind], kind)


@pytest.mark.parametrize(("timing", "method"), [("0", "watchdog_poll"), ("1", "gpu_timing")])
def test_ranks_have_a_gpu_and_latency(daemon, tmp_path, timing, method):
    with Job(tmp_path, "--backend=nccl", env={"TORCH_NCCL_ENABLE_TIMING": timing}) as job:
        drills.wait_until_running(daemon, job)
        metrics = daemon.wait_for(
            lambda m: m.select("nccl_collective_duration_seconds_count", training_job=job.name, method=method),
            "latency",
        )
        used = metrics.by("uuid", "nccl_rank_info", training_job=job.name, backend="nccl", basis="probe")
        assert used
        assert used.keys() <= metrics.by("uuid", "nccl_gpu_memory_used_bytes").keys()
        assert job.finish() == 0


def test_a_watchdog_timeout_is_counted_for_the_victims_only(daemon, tmp_path):
    with Job(tmp_path, "--backend=nccl", "--timeout=30") as job:
        drills.wait_until_running(daemon, job)
        job.inject("sleep", 2)
        job.process.wait(300)
        metrics = daemon.wait_for(
            lambda m: m.select(
                "nccl_last_failure_timestamp_seconds", training_job=job.name, cause="collective_timeout"
            ),
            "the failure",
        )
        timeouts = metrics.by("rank", "nccl_watchdog_timeouts_total", training_job=job.name)
        assert timeouts["2"] == 0
        assert sum(timeouts.values()) >= 1
