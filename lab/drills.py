"""Fault drills on real jobs, the same on every platform."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lab.daemon import Daemon
from lab.jobs import FAULT_STATES, Job

LAYOUTS = ("ddp", "tp_dp", "pipeline")
# Each series ends with a fault that no job survives.
SERIES = (("sleep", "lock", "loader", "checkpoint", "sigkill"), ("cpu_loop", "sigstop", "gil", "exit"))
# torchrun would kill a dead rank's siblings at once, as it does not for the ranks of other nodes.
PATIENT_LAUNCHER = ("--monitor-interval=3600",)


class Outcome(NamedTuple):
    culprit: int
    states: dict[int, str]
    suspects: set[int]
    ever_named: set[int]
    frame: str | None
    exit_code: float | None
    seconds: float


def suspects(metrics, job):
    return set(map(int, metrics.by("rank", "nccl_stall_suspect_info", training_job=job.name)))


def observe(daemon, job, kind, culprit, began, patience=45):
    """Watch until every rank has the state that the fault should give it, or patience runs out."""
    expected = {rank: FAULT_STATES[kind] if rank == culprit else "waiting" for rank in range(job.ranks)}
    ever_named, right_after = set(), None
    while True:
        metrics = daemon.scrape()
        seconds = time.time() - began
        ever_named |= (named := suspects(metrics, job))
        states = metrics.states(job.name)
        right_after = (right_after or seconds) if states == expected else None
        frame = next(iter(metrics.by("frame", "nccl_halted_info", training_job=job.name, rank=str(culprit))), None)
        # A stopped rank's state does not wait for py-spy to bring its line.
        awaits_line = frame == "" and FAULT_STATES[kind] == "unresponsive"
        if (right_after and not awaits_line) or seconds > patience:
            code = metrics.value("nccl_rank_exit_code", training_job=job.name, rank=str(culprit))
            return Outcome(culprit, states, named, ever_named, frame, code, right_after or seconds)
        time.sleep(0.5)


def wait_until_running(daemon, job):
    job.wait_for_steps(3)
    running = dict.fromkeys(range(job.ranks), "running")
    return daemon.wait_for(lambda metrics: metrics.states(job.name) == running, f"{job.name} to run")


def run_series(kind_of_platform, folder, layout, kinds):
    outcomes = {}
    script = (f"--layout={layout}", "--pace=0.3", f"--workers={int('loader' in kinds)}")
    with (
        kind_of_platform(folder / f"{layout}-{kinds[0]}") as platform,
        # With the threshold capped, the daemon cannot learn that the faults are normal.
        Daemon("--stall.max=10s", **platform.daemon_options()) as daemon,
        Job(platform.folder, *script, platform=platform, launcher=PATIENT_LAUNCHER, forks=True) as job,
    ):
        for index, kind in enumerate(kinds):
            wait_until_running(daemon, job)
            culprit = (index + 1) % job.ranks
            if FAULT_STATES[kind] == "exited":
                job.wait_for_steps(15)  # A rank that dies just after waiting is taken for a victim.
            phase = ("forward", "backward")[index % 2]
            began = job.inject(kind, culprit, phase=phase)
            outcomes[layout, kind] = observe(daemon, job, kind, culprit, began)
            job.release()
    return outcomes


def run_all(platform, folder):
    """Every kind of fault on every layout."""
    with ThreadPoolExecutor(platform.side_by_side) as pool:
        runs = [pool.submit(run_series, platform, folder, layout, kinds) for layout in LAYOUTS for kinds in SERIES]
    return {case: outcome for run in runs for case, outcome in run.result().items()}


def check(outcome, kind):
    assert outcome.states == {r: FAULT_STATES[kind] if r == outcome.culprit else "waiting" for r in range(4)}
    assert outcome.suspects == outcome.ever_named == {outcome.culprit}
    assert outcome.exit_code == {"sigkill": -9, "exit": 0}.get(kind)
    if FAULT_STATES[kind] != "exited":
        assert outcome.frame.startswith("train.py:")
