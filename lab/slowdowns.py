"""Real jobs on two nodes that are made slower in known ways, and whether `inspect` says why."""

import json
import re
import subprocess
import time
from contextlib import ExitStack
from typing import NamedTuple

from lab.daemon import EXPORTER
from lab.jobs import Job
from lab.multinode import TWO_NODES, Node
from lab.platforms import TORCH_PYTHON
from lab.servers import free_port

LAYOUTS = ("ddp", "fsdp", "pipeline", "chain")
EVERY_RANK = (0, 1, 2, 3)
_STAGES = {"pipeline": ((0, 1), (2, 3)), "chain": ((0,), (1,), (2,), (3,))}
_WAYS = {
    "rank": ("host", "library", "loader", "gc", "compute"),
    "stage": ("host", "compute"),
    "turns": ("gc", "host", "compute"),
    "all": ("host", "library", "loader", "compute", "network"),
}
# The activity, and the function in `frame`.
_PLACES = {
    "host": ("other", "augment"),
    "library": ("other", "tokenize"),
    "loader": ("data", "decode"),
    "gc": ("gc", None),
    "compute": ("other", "compute"),
    "network": ("communication", None),
}


class Slowdown(NamedTuple):
    cause: str
    how: str
    ranks: tuple  # that are made slower; none for a different one in each step
    ratio: float


def causes_of(layout):
    """In a chain, every rank is a stage."""
    return [cause for cause in _WAYS if cause != {"chain": "rank", "pipeline": None}.get(layout, "stage")]


def random_slowdown(cause, layout, chance):
    ranks = {"turns": (), "all": EVERY_RANK}.get(cause)
    if cause == "stage":
        ranks = chance.choice(_STAGES[layout])
    elif cause == "rank":
        ranks = tuple(
            sorted(chance.sample(EVERY_RANK, 2 if layout in ("ddp", "fsdp") and chance.random() < 0.2 else 1))
        )
    ways = [how for how in _WAYS[cause] if how != "gc" or len(ranks) < 2]
    # A worker is slower than a whole step, which only the first stage is sure to wait for.
    ways = [
        how for how in ways if how not in ("loader", "gc") or layout in ("ddp", "fsdp") or ranks in ((0,), (1,), ())
    ]
    ways = [how for how in ways if how != "library" or layout in ("ddp", "fsdp")]
    return Slowdown(cause, chance.choice(ways), ranks, chance.uniform(1.15, 2))


class Outcome(NamedTuple):
    slowdown: Slowdown
    measured: float
    said: dict
    can_be_told: bool  # It cannot where a GPU or the network is slower, and there is no timing.
    is_on_gpu: bool

    @property
    def expected(self):
        cause = self.slowdown.cause if self.can_be_told else "unknown"
        return cause, list(self.slowdown.ranks) if cause in ("rank", "stage") else []

    @property
    def has_cause(self):
        return (self.said["cause"], self.said["ranks"]) == self.expected

    @property
    def has_place(self):
        if self.is_on_gpu:
            return self.said["frame"] is None
        activity, function = _PLACES[self.slowdown.how]
        if not self.can_be_told:
            return self.said["activity"] is None
        return self.said["activity"] == activity and (not function or str(self.said["frame"]).endswith(f" {function}"))

    @property
    def has_size(self):
        return abs(self.said["slowdown"] / self.measured - 1) <= 0.1

    @property
    def innocents(self):
        return set(self.said["ranks"]) - set(self.slowdown.ranks if self.slowdown.cause in ("rank", "stage") else ())


class SlowJob(ExitStack):
    def __init__(self, folder, platform, layout, *, timed=False, python=TORCH_PYTHON):
        super().__init__()
        self.folder, self._timed = folder, timed
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._platform, port = stack.enter_context(platform(folder)), free_port()
            self.daemons, launchers = [], []
            for index, (name, ranks) in enumerate(TWO_NODES.items()):
                node = stack.enter_context(Node(name))
                launcher = "--nnodes=2", f"--node-rank={index}", "--master-addr=127.0.0.1", f"--master-port={port}"
                options = {"name": "slowing", "ranks": len(ranks), "prefix": node.prefix, "log": folder / f"{name}.log"}
                options |= {"platform": self._platform, "launcher": launcher, "timing": timed, "python": python}
                script = f"--layout={layout}", f"--first-gpu={ranks[0]}"
                launchers.append(stack.enter_context(Job(folder, *script, forks=True, program="slowing.py", **options)))
                self.daemons.append(
                    stack.enter_context(node.exporter(**self._platform.daemon_options(ranks, node.procfs)))
                )
            self._job = launchers[0]
            self._job.wait_for_steps(5)
            self.push(stack.pop_all())
        self.began, self._usual_step = time.time(), None

    def mean_step(self, since):
        logged = re.findall(r"^step \d+ loss 1.0 at (\d+\.\d{3})", self._job.log, re.MULTILINE)
        ends = [end for end in map(float, logged) if end >= since]
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def slow_down(self, slowdown):
        self._usual_step = self._usual_step or self.mean_step(self.began)
        told = {"how": slowdown.how, "ranks": slowdown.ranks, "step": self._usual_step}
        (self.folder / "next").write_text(json.dumps(told | {"extra": (slowdown.ratio - 1) * self._usual_step}))
        (self.folder / "next").rename(self.folder / "slowdown")
        self._slowdown, self.onset = slowdown, time.time()

    def inspect(self, *flags):
        nodes = ",".join(f"127.0.0.1:{daemon.port}" for daemon in self.daemons)
        command = [EXPORTER, "inspect", "slowing", "--nodes", nodes, *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr + self._job.log[-2000:]
        return done.stdout

    def pace(self, *flags):
        return json.loads(self.inspect("--format=json", *flags))["pace"]

    def outcome(self, *flags):
        said, on_gpu = self.pace(*flags), self._platform.backend == "nccl"
        is_hidden = on_gpu and not self._timed and self._slowdown.how in ("compute", "network")
        measured = self.mean_step(self.onset + 5) / self._usual_step
        return Outcome(self._slowdown, measured, said, not is_hidden, on_gpu and self._slowdown.how == "compute")
