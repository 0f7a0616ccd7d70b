"""One job, one fault and one daemon with the shipped thresholds: what it said, against the truth."""

import json
import time
from contextlib import ExitStack
from typing import NamedTuple

from lab.daemon import Daemon
from lab.jobs import Job
from lab.platforms import on_nccl2, torch_version
from lab.servers import fetch

AT_STEP = 12
_PATIENCE = 90
TIMED = {"TORCH_NCCL_ENABLE_TIMING": "1"}
# Faults that are a file of the stand-in's.
DEVICE_FAULTS = ("hang", "slow", "error", "driver", "network", "sleep_locked")
GPU_ONLY_FLAGS = (
    *("--eager", "--sync=never", "--sync=early", "--sync=rank0"),
    *("--backend=cpu:gloo,cuda:nccl", "--backend=nccl-lazy"),
)


class Scenario(NamedTuple):
    truth: str
    expect: str  # "healthy"; the culprit is "named"; "stalled", and it may be; or only "no innocent"
    fault: str | None = None
    flags: str = ""
    env: dict = {}  # noqa: RUF012 - never changed
    culprit: int | None = 1

    def runs_on(self, platform):
        # These are told by a GPU's utilisation, and ranks may have to share the one real GPU.
        needs_own_gpu = self.fault == "evaluate" or "direct" in self.flags or "TORCH_DIST_USE_NCCL2" in self.env
        if self.fault in DEVICE_FAULTS or needs_own_gpu:
            return platform.name == "stand-in"
        needs_gpu = self.env or self.fault in ("skip", "swap") or set(self.flags.split()) & {*GPU_ONLY_FLAGS}
        return platform.backend == "nccl" or not needs_gpu


def _healthy(flags="", env=None):
    return Scenario("healthy", "healthy", flags=flags, env=env or {}, culprit=None)


def _sleeps(flags="", expect="named", env=None):
    return Scenario("rank 1 sleeps", expect, "sleep", flags, env or {})


SCENARIOS = {
    "healthy": _healthy(),
    "healthy-timed": _healthy(env=TIMED),
    "ahead": _healthy("--sync=never"),
    "ahead-timed": _healthy("--sync=never", TIMED),
    "ahead-but-one": _healthy("--sync=rank0 --launch=0.002"),
    "sleep": _sleeps(),
    "sleep-ahead": _sleeps("--sync=never"),
    "sleep-locked": Scenario("rank 1 sleeps, and the others' event queries block", "named", "sleep_locked"),
    "sleep-ddp": _sleeps("--layout=ddp"),
    "sleep-fsdp": _sleeps("--layout=fsdp"),
    "mesh": _sleeps("--layout=mesh"),
    "mesh-eager": _sleeps("--layout=mesh --eager"),
    "pipeline": _sleeps("--layout=batched_pipeline"),
    "sendrecv": _sleeps("--layout=pipeline"),
    "ring": _sleeps("--layout=ring"),
    "late-group": _sleeps("--layout=late_group"),
    "late-group-eager": _sleeps("--layout=late_group --eager"),
    "late-pairs": _sleeps("--layout=late_pairs"),
    "blocking-wait": _sleeps(env={"TORCH_NCCL_BLOCKING_WAIT": "true"}, expect="no innocent"),
    "mixed-group": _sleeps("--layout=ddp --backend=cpu:gloo,cuda:nccl"),
    "direct": Scenario("rank 1 sleeps, and the others call NCCL past PyTorch", "named", "sleep", "--layout=direct"),
    "first": Scenario(
        "rank 1 never reaches the first collective", "named", flags="--start-delay=3600 --slow-starter=1"
    ),
    "hang": Scenario("rank 1's GPU hangs in a kernel", "stalled", "hang"),
    "hang-timed": Scenario("rank 1's GPU hangs in a kernel", "named", "hang", env=TIMED),
    "hang-sync": Scenario("rank 1's GPU hangs before it enqueues the collective", "named", "hang", "--sync=early"),
    "raise": Scenario("rank 1 raises, and destroys its group on the way out", "no innocent", "crash_tidily"),
    "kill": Scenario("rank 1 is killed", "no innocent", "sigkill"),
    "skip": Scenario("rank 1 skips a collective", "named", "skip"),
    "swap": Scenario("rank 1 calls another collective", "named", "swap"),
    "network": Scenario("the network hangs", "stalled", "network", culprit=None),
    "network-timed": Scenario("the network hangs", "stalled", "network", env=TIMED, culprit=None),
    "checkpoint": Scenario("rank 0 writes a checkpoint", "named", "checkpoint", culprit=0),
    "evaluate": Scenario("rank 0 evaluates on its GPU", "named", "evaluate", culprit=0),
    "slow": Scenario("rank 1's kernels take three times as long", "healthy", "slow"),
    "slow-timed": Scenario("rank 1's kernels take three times as long", "healthy", "slow", env=TIMED),
    "lag": Scenario("rank 1's host adds 0.1 s to each step of 0.2 s", "healthy", flags="--late-rank=1"),
    "error": Scenario("rank 1 has an illegal memory access", "no innocent", "error"),
    "driver": Scenario("rank 1's driver calls block", "named", "driver"),
}
if on_nccl2():
    SCENARIOS |= {
        "lazy": _sleeps("--layout=batched_pipeline --backend=nccl-lazy"),
        "blocking-wait": SCENARIOS["blocking-wait"]._replace(expect="named"),
        "hang-timed": SCENARIOS["hang-timed"]._replace(expect="stalled"),
    }
elif torch_version() == (2, 14):
    SCENARIOS["no-recorder"] = Scenario(
        "rank 1 sleeps, on a backend with no recorder", "named", "sleep", env={"TORCH_DIST_USE_NCCL2": "1"}
    )


class Result(NamedTuple):
    named: set[int]  # at any time, in a stall or for a failure
    named_after: float | None
    stalled_after: float | None
    states: dict[int, str]  # in the last view of a stall, or else the last of all
    outcomes: list[str]  # of the incidents that closed
    log: str

    def meets(self, scenario):
        innocent = self.named - {scenario.culprit}
        if scenario.expect == "healthy":
            return self.stalled_after is None and not self.named and set(self.states.values()) == {"running"}
        has_stalled = self.stalled_after is not None or scenario.expect == "no innocent"
        return not innocent and has_stalled and (bool(self.named) or scenario.expect != "named")


def start(scenario, platform, *flags, **options):
    script = ("--layout=plain", "--pace=0", "--compute=0.2", f"--change-at={AT_STEP}", *scenario.flags.split(), *flags)
    job = Job(platform.folder / "job", *script, platform=platform, env=scenario.env, **options)
    if scenario.fault:
        job.arm(scenario.fault, 1 if scenario.culprit is None else scenario.culprit, step=AT_STEP)
    return job


def run(scenario, kind, folder, *, seconds, timeout=600, to_the_end=False, forks=False):
    """Watch for `seconds` after the fault. Without `to_the_end`, stop a moment after the culprit is named."""
    with ExitStack() as stack:
        platform = stack.enter_context(kind(folder))
        daemon = stack.enter_context(Daemon(**platform.daemon_options()))
        job = stack.enter_context(start(scenario, platform, f"--timeout={timeout}", forks=forks))
        if scenario.fault:
            began = job.wait_for_fault(timeout=300)
        else:
            job.wait_for_ranks() if "--start-delay" in scenario.flags else job.wait_for_steps()
            began = time.time()
        named, named_after, stalled_after, states, deadline = set(), None, None, {}, began + seconds
        # A daemon raises its threshold for a job that has paused before, as jobs do on a busy machine.
        patience = _PATIENCE if scenario.expect in ("named", "stalled") else 0
        while (now := time.time()) < max(deadline, began + patience):
            seen = [
                each for each in json.loads(fetch(f"{daemon.url}/status"))["jobs"] if each["training_job"] == job.name
            ]
            blamed = daemon.scrape().by("rank", "nccl_failure_suspect_info", training_job=job.name)
            for view in seen:
                named |= {*view["suspect_ranks"], *map(int, blamed)}
                stalled_after = stalled_after or (now - began if view["stalled"] else None)
                named_after = named_after or (now - began if named else None)
                if stalled_after is None or "waiting" in (rank["state"] for rank in view["ranks"]):
                    states = {rank["rank"]: rank["state"] for rank in view["ranks"]}
            if job.process.poll() is not None or (named and not to_the_end):
                deadline = min(deadline, now + 4)
            if job.process.poll() is not None or named or (stalled_after and scenario.expect == "stalled"):
                patience = 0
            time.sleep(1)
        outcomes = [record["outcome"] for record in daemon.incidents(job.name) if record["outcome"]]
        return Result(named, named_after, stalled_after, states, outcomes, job.log[-3000:])
