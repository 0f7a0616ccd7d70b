"""torchrun with its own `--start-method=fork`. Importing torch is most of a drill's cost, and this does it once."""

import os
import sys
from pathlib import Path

import torch
from torch.distributed import run
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

LAUNCHER = os.getpid()
start_workers = LocalElasticAgent._start_workers
gate = []  # a pipe, which is closed when the ranks may go


def start_workers_together(agent, group):
    """The first launcher's store looks up the name of each rank that connects, under a lock of glibc's. A rank that is
    forked at that moment inherits the lock, and hangs. So no rank goes until that launcher has forked all of its own."""
    gate[:] = os.pipe()
    try:
        pids = start_workers(agent, group)
        if group.group_rank == 0:
            group.store.set("forked", "")
        group.store.wait(["forked"])
        return pids
    finally:
        while gate:
            os.close(gate.pop())


def hide_from_launcher(module):
    """The launcher asks only to choose a NUMA binding, and the asking would make CUDA unusable in its children."""
    is_available = module.is_available
    module.is_available = lambda: os.getpid() != LAUNCHER and is_available()


def become_a_rank():
    """As one that was started afresh: it leads a process group, and does not bear the launcher's name."""
    if os.getppid() == LAUNCHER:
        os.setpgid(0, 0)
        Path("/proc/self/comm").write_text("python3")
        if gate:
            os.close(gate.pop())
            with open(gate.pop(), "rb") as until_closed:
                until_closed.read()


if __name__ == "__main__":
    hide_from_launcher(torch.accelerator)
    hide_from_launcher(torch.cuda)
    LocalElasticAgent._start_workers = start_workers_together
    os.register_at_fork(after_in_child=become_a_rank)
    run.main(["--start-method=fork", "--run-path", *sys.argv[1:]])
