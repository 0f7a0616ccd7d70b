"""Real torchrun jobs, with faults injected and released on command."""

import itertools
import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from lab.daemon import EXPORTER
from lab.platforms import TORCH_PYTHON, on_nccl2
from lab.servers import free_port, wait_until

TRAINING = Path(__file__).with_name("training")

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
_PHASES = {
    "loader": "loader",
    **dict.fromkeys(("skip", "swap"), "call"),
    **dict.fromkeys(("odd_op", "odd_size", "odd_type"), "reduce"),
    **dict.fromkeys(("batch_more", "batch_less"), "batch"),
    "odd_order": "forward",
}
_fault_ids = itertools.count()


def _run_with(probe, timing):
    return [EXPORTER, "run", *["--timing"] * timing, "--"] if probe else []


class LoneRank(subprocess.Popen):
    """One case of lone_rank.py."""

    def __init__(self, platform, *case, probe=True, timing=False, env=None):
        self.name = f"{case[0]}-{os.urandom(3).hex()}"
        quiet = {"NCCL_EXPORTER_JOB": self.name, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        quiet |= {"LONE_RANK_BACKEND": platform.backend}
        # The rank uses GPU 2, and nccl2 takes its GPU from this variable.
        quiet |= {"LOCAL_RANK": "2"} if on_nccl2() else {}
        command = [*_run_with(probe, timing), TORCH_PYTHON, TRAINING / "lone_rank.py", *case]
        env = {**os.environ, **quiet, **platform.env, **(env or {})}
        super().__init__(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def finding(self):
        return json.loads(self.stdout.readline())

    def close(self):
        self.kill()
        self.communicate()


class Job:
    """`script` are the flags of train.py. For one node of several, give `launcher` flags and share `control`."""

    def __init__(
        self,
        control,
        *script,
        name=None,
        ranks=4,
        platform=None,
        probe=True,
        timing=False,
        launcher=(),
        forks=False,
        env=None,
        prefix=(),
        log=None,
        program="train.py",
        python=TORCH_PYTHON,
    ):
        self.control = Path(control)
        self.control.mkdir(parents=True, exist_ok=True)
        self.name = name or f"{self.control.name}-{os.urandom(3).hex()}"
        self.ranks = ranks
        self.log_path = Path(log or self.control / "job.log")
        if not any(str(flag).startswith("--master") for flag in launcher):
            launcher = (*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}")
        if platform:
            script, env = (f"--backend={platform.backend}", *script), {**platform.env, **(env or {})}
        launch = [TRAINING / "forking_torchrun.py"] if forks else ["-m", "torch.distributed.run"]
        torchrun = [python, *launch, f"--nproc-per-node={ranks}", *launcher]
        command = [*torchrun, TRAINING / program, self.control, *script]
        with self.log_path.open("ab") as output:
            self.process = subprocess.Popen(
                [*map(str, prefix), *_run_with(probe, timing), *map(str, command)],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **self._environment(), **(env or {})},
            )
        self._in_own_namespace = bool(prefix)

    def _environment(self):
        return {
            "NCCL_EXPORTER_JOB": self.name,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            # After a timeout the watchdog waits four times this for dumps before it aborts.
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1500",
            "TORCH_FR_DUMP_TEMP_FILE": str(self.control / "trace_rank_"),
        }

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

    @property
    def latest_step(self):
        return int(re.findall(r"^step (\d+) loss", self.log, re.MULTILINE)[-1])

    def wait_for_steps(self, count=3, timeout=240):
        target = self.step + count
        self._wait(lambda: self.step >= target, f"step {target}", timeout)

    def _wait(self, condition, what, timeout, interval=0.2):
        """A job that has ended fails at once."""

        def is_met():
            has_ended = self.process.poll() is not None
            with suppress(OSError):
                if result := condition():
                    return result
            assert not has_ended, f"the job ended before {what}\n{self.log[-3000:]}"
            return None

        return wait_until(is_met, lambda: f"{what}\n{self.log[-3000:]}", timeout, interval)

    def pid(self, rank):
        return int((self.control / f"pid.{rank}").read_text())

    def wait_for_ranks(self, timeout=240):
        wait_until(lambda: len(list(self.control.glob("pid.*"))) >= self.ranks, lambda: self.log[-3000:], timeout)

    def arm(self, kind, *ranks, seconds=3600, phase="forward", step=0):
        """`loader` needs `--workers=1`, and `skip` and `swap` the plain layout."""
        fault = {"id": f"{os.getpid()}-{next(_fault_ids)}", "kind": kind, "ranks": ranks, "seconds": seconds}
        (self.control / "fault").write_text(json.dumps({**fault, "phase": _PHASES.get(kind, phase), "step": step}))
        self._marker = self.control / f"began.{fault['id']}.{ranks[0]}"

    def wait_for_fault(self, timeout=120):
        """Returns the Unix time at which it began."""
        return float(self._wait(self._marker.read_text, "the fault", timeout, interval=0.05))

    def inject(self, kind, *ranks, **options):
        self.arm(kind, *ranks, **options)
        return self.wait_for_fault()

    def release(self):
        """Ends any fault of the host but those that kill."""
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
