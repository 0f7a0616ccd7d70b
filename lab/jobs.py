"""Real torchrun jobs, with faults injected and released on command."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from lab.daemon import EXPORTER
from lab.servers import free_port, wait_until

TRAIN = str(Path(__file__).with_name("train.py"))
TORCHRUN = str(Path(sys.executable).with_name("torchrun"))

# The state that each kind of fault should give its rank.
FAULT_STATES = {
    "sleep": "stuck",
    "lock": "stuck",
    "loader": "stuck",
    "cpu_loop": "busy",
    "checkpoint": "busy",
    "gil": "stuck",
    "sigstop": "unresponsive",
    "sigkill": "exited",
    "exit": "exited",
}
_fault_ids = itertools.count()


class Job:
    """`script` are the flags of train.py. For one node of several, give `launcher` flags and share `control`."""

    def __init__(self, control, *script, name=None, ranks=4, probe=True, launcher=(), env=None, prefix=(), log=None):
        self.control = Path(control)
        self.control.mkdir(parents=True, exist_ok=True)
        self.name = name or f"{self.control.name}-{os.urandom(3).hex()}"
        self.ranks = ranks
        self.log_path = Path(log or self.control / "job.log")
        if not any(str(flag).startswith("--master") for flag in launcher):
            launcher = (*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}")
        command = [TORCHRUN, f"--nproc-per-node={ranks}", *launcher, TRAIN, self.control, *script]
        with self.log_path.open("ab") as output:
            self.process = subprocess.Popen(
                [*map(str, prefix), *([EXPORTER, "run", "--"] if probe else []), *map(str, command)],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **self.environment(self.name), **(env or {})},
            )
        self._in_own_namespace = bool(prefix)

    @staticmethod
    def environment(name):
        return {"NCCL_EXPORTER_JOB": name, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def step(self):
        """Counted across restarts, after which the log's own numbers begin again."""
        return len(re.findall(r"^step \d+ loss", self.log, re.MULTILINE))

    def wait_for_steps(self, count=3, timeout=240):
        target = self.step + count
        wait_until(lambda: self.step >= target, lambda: f"step {target}\n{self.log[-3000:]}", timeout)

    def pid(self, rank):
        return int((self.control / f"pid.{rank}").read_text())

    def inject(self, kind, *ranks, seconds=3600, phase="forward", timeout=120):
        """Returns the Unix time at which the fault began. `loader` needs `--workers=1`."""
        fault = {"id": f"{os.getpid()}-{next(_fault_ids)}", "kind": kind, "ranks": ranks, "seconds": seconds}
        (self.control / "fault").write_text(json.dumps({**fault, "phase": "loader" if kind == "loader" else phase}))
        marker = self.control / f"began.{fault['id']}.{ranks[0]}"
        return float(wait_until(marker.read_text, lambda: f"the fault\n{self.log[-3000:]}", timeout, interval=0.05))

    def release(self):
        """Ends any fault but `gil`, which lasts its seconds, and those that kill."""
        (self.control / "fault").unlink(missing_ok=True)
        if not self._in_own_namespace:
            for pid in self._children():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def finish(self, timeout=120):
        (self.control / "finish").touch()
        return self.process.wait(timeout)

    def _children(self):
        with suppress(OSError):
            if self.process.poll() is None:
                tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
                return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
        return []

    def kill(self):
        (self.control / "fault").unlink(missing_ok=True)
        children = self._children()
        self.process.kill()
        for pid in children:
            # Each rank leads a process group, which holds its DataLoader workers.
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        self.process.wait()
