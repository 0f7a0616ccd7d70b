"""A real job on two nodes goes through every phase. What does `goodput` say of it, through a real Prometheus?"""

import json
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from lab.daemon import EXPORTER
from lab.jobs import Job
from lab.multinode import TWO_NODES, Node, signal_all
from lab.platforms import TORCH_PYTHON
from lab.prometheus import Prometheus, faster, tuned_rules
from lab.servers import free_port, wait_until

RANKS = 4


def goodput(url, *flags):
    command = [EXPORTER, "goodput", f"--prometheus={url}", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rows_of(url, *flags):
    done = goodput(url, "--format=json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["rows"]


class Outcome(NamedTuple):
    """Seconds of each rank, by phase."""

    truth: Counter
    said: Counter
    row: dict

    def misses(self, seconds=15):
        """The phases that are off by more than that, and by more than 10%."""
        errors = {phase: self.said[phase] - self.truth[phase] for phase in self.said}
        return {phase: off for phase, off in errors.items() if abs(off) > max(seconds, self.truth[phase] / 10)}

    @property
    def error_of_sum(self):
        return abs(self.said.total() / self.truth.total() - 1)

    def __str__(self):
        return ", ".join(f"{phase} {self.said[phase]:.0f}/{self.truth[phase]:.0f}" for phase in self.said)


class PhasedJob(ExitStack):
    """With `disturbed`, each daemon is killed once and Prometheus twice, in the middle of a phase."""

    def __init__(self, folder, platform, *flags, seconds, speed=1, disturbed=False, **options):
        super().__init__()
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._flags, self._seconds, self._speed = folder, flags, seconds, speed
        self._is_disturbed = disturbed
        self._options = {"program": "phased.py", "forks": True, "python": TORCH_PYTHON} | options
        with ExitStack() as stack:
            self._platform = stack.enter_context(platform(folder))
            self._nodes = {name: stack.enter_context(Node(name)) for name in TWO_NODES}
            self._of_daemons = {
                name: self._platform.daemon_options(TWO_NODES[name], node.procfs) for name, node in self._nodes.items()
            }
            self.push(stack.pop_all())
        self._address, self._daemons = f"127.0.0.1:{free_port()}", {}

    def run(self):
        for name in self._nodes:
            self._start_daemon(name)
        self._start_prometheus()
        self._launch()
        self._disturb("waiting", self._restart_prometheus)
        self._wait_for("paused")
        self._disturb(None, lambda: self._restart_daemon("node-a"), when=(self._folder / "model.pt").exists)
        hung_at = self._wait_for("stalled")[1]
        self._disturb("stalled", lambda: self._restart_daemon("node-b"))
        time.sleep(max(hung_at + 2 * self._seconds - time.time(), 0))
        for job in self._jobs:
            signal_all(job.process, signal.SIGKILL)
        killed_at = time.time()
        time.sleep(self._seconds)
        self._launch("--resume")
        self._disturb(None, self._restart_prometheus, when=lambda: len(self._noted("starting")) == 2)
        self._wait_for("redone")
        wait_until(lambda: not self._live_ranks(), "the ranks to end", 600)
        ended_at = time.time()
        assert [job.process.wait(60) for job in self._jobs] == [0, 0], self._jobs[0].log[-3000:]
        time.sleep(5 + 50 / self._speed)
        return self._outcome(killed_at, ended_at)

    def _outcome(self, killed_at, ended_at):
        assert self.prometheus.rule_errors() == {}
        truth = Counter()
        for phase, began, ended in self._noted():
            truth[phase] += (killed_at if phase == "stalled" else ended) - began
        (_, first_began, _), (_, second_began, _) = self._noted("starting")
        truth["restarting"] = second_began - killed_at
        truth["training"] = ended_at - first_began - truth.total()
        [row] = rows_of(self.prometheus.url, "--by=job")
        return Outcome(truth, Counter({phase: hours * 3600 / RANKS for phase, hours in row["gpu_hours"].items()}), row)

    def _live_ranks(self):
        return sum(daemon.scrape().value("nccl_job_live_ranks") for daemon in self._daemons.values())

    def _launch(self, *flags):
        self._jobs, port = [], free_port()
        for index, (name, ranks) in enumerate(TWO_NODES.items()):
            launcher = "--nnodes=2", f"--node-rank={index}", "--master-addr=127.0.0.1", f"--master-port={port}"
            options = {"name": "phased", "ranks": len(ranks), "prefix": self._nodes[name].prefix, "launcher": launcher}
            options |= {"log": self._folder / f"{name}.log", "platform": self._platform, **self._options}
            script = f"--seconds={self._seconds}", f"--first-gpu={ranks[0]}", *self._flags, *flags
            self._jobs.append(self.enter_context(Job(self._folder, *script, **options)))

    def _noted(self, phase=None):
        path = self._folder / "phases"
        lines = path.read_text().splitlines() if path.exists() else ()
        return [noted for noted in map(json.loads, lines) if phase in (None, noted[0])]

    def _wait_for(self, phase):
        return wait_until(lambda: self._noted(phase), lambda: f"{phase}\n{self._jobs[0].log[-3000:]}", 900)[0]

    def _disturb(self, phase, action, when=None):
        if self._is_disturbed:
            wait_until(when or (lambda: self._noted(phase)), "the moment for a restart", 900)
            time.sleep(self._seconds / 3)
            action()

    def _start_daemon(self, name):
        self._daemons[name] = self.enter_context(self._nodes[name].exporter(**self._of_daemons[name]))

    def _restart_daemon(self, name):
        signal_all(self._daemons[name].process, signal.SIGKILL)
        time.sleep(3)
        self._start_daemon(name)

    def _start_prometheus(self):
        targets = [f"127.0.0.1:{node.port}" for node in self._nodes.values()]
        rules = tuned_rules(self._folder, speed=self._speed)
        options = {"storage": self._folder / "tsdb", "address": self._address, "scrape": faster("15s", self._speed)}
        self.prometheus = self.enter_context(Prometheus(targets, rules=rules, **options))

    def _restart_prometheus(self):
        self.prometheus.process.kill()
        time.sleep(self._seconds / 2)
        self._start_prometheus()
