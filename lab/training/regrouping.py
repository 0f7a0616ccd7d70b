"""Four processes make one default group after another, and those that are left out stay alive, as spares do.

`regrouping.py CONTROL --backend=NAME MEMBERS...`, where each MEMBERS is like `0,3,2`. The last group's rank 2 sleeps once
CONTROL/hang exists. Each group but the last lasts until CONTROL/next.N exists.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

control, backend, process = Path(sys.argv[1]), sys.argv[2].removeprefix("--backend="), int(os.environ["RANK"])
device = torch.device("cuda", process) if backend == "nccl" else torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def load_batch(number):
    time.sleep(3600 if dist.get_rank() == 2 and (control / "hang").exists() else 0.2)
    return torch.full((1,), float((control / f"next.{number}").exists()), device=device)


for number, listed in enumerate(sys.argv[3:]):
    members = [int(member) for member in listed.split(",")]
    if process not in members:
        while not (control / f"next.{number}").exists():
            time.sleep(0.2)
        continue
    place = {"rank": members.index(process), "world_size": len(members)}
    dist.init_process_group(backend, store=dist.PrefixStore(str(number), store), **place)
    is_over = False
    while not is_over:
        votes = load_batch(number)
        dist.all_reduce(votes)
        is_over = votes.item() > 0
    dist.destroy_process_group()
