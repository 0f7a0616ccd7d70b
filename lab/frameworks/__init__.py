"""Small real jobs of two ranks under each training framework, on gloo. `workload.py` says how a test steps in."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from lab.daemon import EXPORTER
from lab.servers import free_port, wait_until
from nccl_exporter.sources.procfs import Procfs

SCRIPTS = Path(__file__).parent
# RUN stands for `nccl-exporter run --`, or for nothing.
COMMANDS = {
    "trainer": "RUN accelerate launch --multi_gpu --num_processes=2 --main_process_port=PORT by_trainer.py 2>&1 | tee LOG",
    "lightning": "RUN python by_lightning.py > LOG 2>&1",
    "lightning-tqdm": "BAR=tqdm RUN python by_lightning.py > LOG 2>&1",
    "deepspeed": "LOCAL_SIZE=2 RUN deepspeed --num_gpus=2 --master_port=PORT by_deepspeed.py > LOG 2>&1",
    "ray": "RUN python by_ray.py > LOG 2>&1",
    "mpirun": "MASTER_ADDR=127.0.0.1 MASTER_PORT=PORT mpirun --allow-run-as-root --oversubscribe --bind-to none"
    " --mca oob_tcp_if_include lo -n 2 RUN python by_mpirun.py > LOG 2>&1",
}
_ON_THIS_MACHINE_ALONE = {
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
}


class FrameworkJob:
    def __init__(self, framework, control, *, probe, programs=None, prefix=()):
        """`programs` is the folder of the Python that has the frameworks."""
        self.control, self.name = control, f"{framework}-{os.urandom(3).hex()}"
        words = {"RUN ": f"{EXPORTER} run -- " * probe, "=PORT": f"={free_port()}", "LOG": str(control / "job.log")}
        command = COMMANDS[framework]
        for word, meaning in words.items():
            command = command.replace(word, meaning)
        own = {
            "CONTROL": str(control),
            "HOME": str(control),
            "NCCL_EXPORTER_JOB": self.name,
            "PYTHONPATH": str(SCRIPTS),
        }
        path = {"PATH": f"{programs or Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.process = subprocess.Popen(
            [*prefix, "bash", "-o", "pipefail", "-c", f'cd "$0" && {command}', SCRIPTS],
            env=os.environ | _ON_THIS_MACHINE_ALONE | own | path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in Procfs().family(self.process.pid) if self.process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return (self.control / "job.log").read_text(errors="replace")

    def wait_for(self, name, timeout=300):
        """Returns the Unix time at which the job wrote that file."""
        path = self.control / name
        wait_until(lambda: path.exists() or self.process.poll() is not None, lambda: self.log[-3000:], timeout, 0.05)
        assert path.exists(), self.log[-3000:]
        return path.stat().st_mtime

    def wait_for_steps(self, count):
        for _ in range(count):
            (self.control / "stepped.1").unlink(missing_ok=True)
            self.wait_for("stepped.1")

    def finish(self):
        (self.control / "finish").touch()
        return self.process.wait(120)
