"""A gloo job for pods and Slurm steps. The last rank hangs once the file named by the first argument exists.

The job ends once that name exists with `.end` after it.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def load_batch():
    while dist.get_rank() == dist.get_world_size() - 1 and os.path.exists(sys.argv[1]):
        time.sleep(1)
    return torch.ones(1024)


dist.init_process_group("gloo", timeout=timedelta(seconds=int(os.environ.get("TIMEOUT_SECONDS", "1800"))))
for step in range(1, 100_000):
    batch = load_batch() * os.path.exists(f"{sys.argv[1]}.end")
    dist.all_reduce(batch)
    if batch.any():
        break
    if dist.get_rank() == 0:
        print(f"step {step} | loss {1 / step:.4f}", flush=True)
        # Enough for the kubelet to rotate this log within seconds.
        print("." * 4000, flush=True)
    time.sleep(0.2)
