"""A job on NCCL, from its GPUs and latency to its watchdog's timeout."""

from contextlib import closing

import pytest

from lab import drills
from lab.daemon import Daemon
from lab.jobs import Job, LoneRank
from lab.platforms import on_nccl2

ON = ("stand-in", "gpu")


@pytest.fixture
def machine(platform, tmp_path):
    with platform(tmp_path) as machine:
        yield machine


@pytest.fixture
def daemon(machine):
    with Daemon("--nvml.interval=1s", **machine.daemon_options()) as daemon:
        yield daemon


def test_timed_ranks_have_a_gpu_and_latency(machine, daemon):
    with Job(machine.folder, platform=machine, timing=True) as job:
        drills.wait_until_running(daemon, job)
        counts = "nccl_collective_duration_seconds_count"
        metrics = daemon.wait_for(lambda m: m.select(counts, training_job=job.name), "latency")
        assert metrics.by("method", counts, training_job=job.name).keys() == {"gpu_timing"}
        used = metrics.by("uuid", "nccl_rank_info", training_job=job.name, backend="nccl", basis="probe")
        assert used
        assert used.keys() <= metrics.by("uuid", "nccl_gpu_memory_used_bytes").keys()
        assert job.finish() == 0


def test_ranks_are_found_without_the_probe_or_a_launcher_that_is_known(machine):
    """Only a backend's own threads tell a rank from any other program."""
    task = {"RANK": "0", "WORLD_SIZE": "1"}
    with (
        closing(LoneRank(machine, "train_until_told", probe=False, env=task)) as rank,
        closing(LoneRank(machine, "use_the_gpu_alone", probe=False, env=task)) as bystander,
    ):
        assert (rank.finding(), bystander.finding()) == (True, True)
        with Daemon(collectors=("processes",)) as daemon:
            metrics = daemon.wait_for(lambda m: m.select("nccl_rank_info", training_job=rank.name), "the rank")
    assert metrics.by("backend", "nccl_rank_info", training_job=rank.name).keys() == {"nccl"}
    assert metrics.select("nccl_rank_info", training_job=bystander.name) == []


def test_a_stall_that_the_watchdog_ends_is_no_recovery_and_only_victims_time_out(machine, daemon):
    # The launcher leaves the culprit alone, and each victim lingers after its abort, as one that cleans up does.
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
    with Job(machine.folder, "--timeout=25", platform=machine, env=env, launcher=drills.PATIENT_LAUNCHER) as job:
        drills.wait_until_running(daemon, job)
        job.inject("sleep", 2)
        metrics = daemon.wait_for(lambda _: len(daemon.incidents(job.name)) > 1, "the incident to close", timeout=120)
        assert [(each["suspect_ranks"], each["outcome"]) for each in daemon.incidents(job.name)] == [
            ([2], None),
            ([2], "ended"),
        ]
        assert metrics.select("nccl_last_failure_timestamp_seconds", training_job=job.name, cause="collective_timeout")
        timeouts = metrics.by("rank", "nccl_watchdog_timeouts_total", training_job=job.name)
        assert (timeouts["2"], max(timeouts.values())) == (0, 1)
        assert not metrics.select("nccl_collective_duration_seconds_count", training_job=job.name)


@pytest.mark.skipif(not on_nccl2(), reason="only nccl2 lets a rank run on after its timeout")
def test_ranks_that_run_on_and_exit_with_0_after_the_abort_are_victims_of_a_failed_job(machine, daemon):
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "15000"}  # PyTorch's default
    flags = ("--timeout=25", "--steps=100", "--quit")
    with Job(machine.folder, *flags, platform=machine, env=env, launcher=drills.PATIENT_LAUNCHER) as job:
        job.arm("sleep", 2, phase="reduce", step=100)
        named = set()

        def have_exited(metrics):
            for name in ("nccl_stall_suspect_info", "nccl_failure_suspect_info", "nccl_halted_info"):
                named.update(metrics.by("rank", name, training_job=job.name))
            # An exit is seen at once, and the lines before it at the log's next poll.
            is_read = sum(metrics.by("rank", "nccl_watchdog_timeouts_total", training_job=job.name).values()) >= 3
            exits = list(metrics.states(job.name).values()).count("exited")
            return is_read and exits == 3 and daemon.incidents(job.name)[1:]

        metrics = daemon.wait_for(have_exited, "the victims to exit", timeout=240)
        assert (named, daemon.incidents(job.name)[1]["outcome"]) == ({"2"}, "ended")
        assert metrics.by("rank", "nccl_watchdog_timeouts_total", training_job=job.name) == dict(
            zip("0123", (1, 1, 0, 1), strict=True)
        )
        failed = {"training_job": job.name, "cause": "collective_timeout"}
        daemon.wait_for(lambda m: m.select("nccl_last_failure_timestamp_seconds", **failed), "the failure")
        assert metrics.by("rank", "nccl_rank_exit_code", training_job=job.name) == {"0": 0, "1": 0, "3": 0}
