"""A hung job of two ranks that starts in a moment: the real probe over a fake torch.

`python -m lab.hung_job NAME` runs until its input is closed. Rank 1 sleeps, and rank 0 waits for it: in a receive
that the probe sees only as some wait, or with WAITS_IN=all_reduce in a collective.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from lab.fake_torch import FakeNccl
from nccl_probe.probe_parts.runner import Runner

PRIVATE_FRAME = "unpublished_method"  # It is in both ranks' stacks, and is the line of neither.


def load_batch():
    time.sleep(3600)


def await_gradients(nccl):
    if os.environ.get("WAITS_IN") == "all_reduce":
        nccl.enqueue()
    else:
        nccl.transfer("recv 0<-1")  # No metric shows the line of a receive.
    threading.Event().wait()


def unpublished_method(nccl):
    for _ in range(6):
        nccl.run(2)
        time.sleep(0.5)
    if nccl.rank == 1:
        load_batch()
    await_gradients(nccl)


def be_watchdog():
    """The probe knows PyTorch's by its name, and by its waking every tenth of a second."""
    Path("/proc/thread-self/comm").write_text("pt_nccl_watchdg")
    while True:
        threading.Event().wait(0.1)


def main(name):
    os.environ.update(NCCL_EXPORTER_JOB=name, TORCH_FR_BUFFER_SIZE="512")
    nccl = FakeNccl(rank=int(os.fork() == 0), world=2)
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    threading.Thread(target=be_watchdog, daemon=True).start()
    sys.modules["torch"] = nccl.torch
    Runner(nccl.c10d).install()
    unpublished_method(nccl)


@contextmanager
def hung_job(name, launcher=(), env=None):
    command = [*launcher, sys.executable, "-m", "lab.hung_job", name]
    options = {"env": os.environ | (env or {}), "cwd": Path(__file__).parents[1]}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as job:
        yield job


if __name__ == "__main__":
    main(*sys.argv[1:])
