"""torchrun with its own `--start-method=fork`. Importing torch is most of a drill's cost, and this does it once."""

import os
import sys
from pathlib import Path

import torch
from torch.distributed import run

LAUNCHER = os.getpid()
is_available = torch.accelerator.is_available


def become_a_rank():
    """As one that was started afresh: it leads a process group, and does not bear the launcher's name."""
    if os.getppid() == LAUNCHER:
        os.setpgid(0, 0)
        Path("/proc/self/comm").write_text("python3")


if __name__ == "__main__":
    # The launcher asks only to choose a NUMA binding, and the asking would make CUDA unusable in its children.
    torch.accelerator.is_available = lambda: os.getpid() != LAUNCHER and is_available()
    os.register_at_fork(after_in_child=become_a_rank)
    run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
