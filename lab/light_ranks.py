"""Ranks that cost almost nothing: the real probe over a fake torch, for benchmarks that need many.

`python -m lab.light_ranks FOLDER JOBS RANKS GROUPS SECONDS AT_ONCE` runs JOBS jobs, AT_ONCE at a time.
Each rank writes steps to a log of its own in FOLDER. Every tenth job ends in a watchdog timeout.
"""

import os
import sys
import time

from lab.fake_torch import FakeNccl
from nccl_probe.probe_parts.runner import Runner


def timeout_line(rank, seq):
    return f"[rank{rank}]:[E ProcessGroupNCCL.cpp:563] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600052 milliseconds before timing out.\n"


def be_rank(folder, job, rank, world, groups, seconds):
    os.environ.update(NCCL_EXPORTER_JOB=f"light-{job}", TORCH_FR_BUFFER_SIZE="512")
    path = f"{folder}/{job}-{rank}.log"
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    nccl = FakeNccl(rank, world)
    names = [str(number) for number in range(groups)]
    for name in names[1:]:
        nccl.new_group(name, range(world))
    sys.modules["torch"] = nccl.torch
    Runner(nccl.c10d).install()
    for step in range(1, seconds + 1):
        for name in names:
            nccl.run(2, group=name)
        if rank == 0:
            os.write(1, f"step {step} loss 1.5\n".encode())
        time.sleep(1)
    if job % 10 == 9:
        os.write(1, timeout_line(rank, step).encode())
    os.unlink(path)


def main(folder, *numbers):
    jobs, ranks, groups, seconds, at_once = map(int, numbers)
    running = 0
    for job in range(jobs):
        for rank in range(ranks):
            if running == at_once * ranks:
                os.wait()
                running -= 1
            if os.fork() == 0:
                be_rank(folder, job, rank, ranks, groups, seconds)
                os._exit(0)
            running += 1
        print(job, flush=True)
    for _ in range(running):
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
