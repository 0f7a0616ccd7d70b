"""A one-rank DDP job that takes a turn for each line of input. Its Python is busy: the worst case for the GIL."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

TURN_STEPS = 10
RING_ENTRIES, WATCHED_STEP = 2000, 0.1


def main(backend):
    device = "cuda" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(24))).to(device)
    model, batch = (
        torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.5),
        torch.ones(32, 128, device=device),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for line in sys.stdin:
        if line.startswith("watch"):
            print(longest_pause(float(line.split()[1]), device, optimizer), flush=True)
            continue
        started = time.perf_counter()
        for _ in range(TURN_STEPS):
            model(batch).sum().backward()
        optimizer.step()  # The probe measures no single step that is as quick as one of those passes.
        print((time.perf_counter() - started) / TURN_STEPS, flush=True)
    os._exit(0)


def longest_pause(seconds, device, optimizer):
    """The longest that this thread stood still while the probe's threads ran, with the recorder full.

    Only their CPU time counts, so a busy machine adds little. What they do without the GIL counts too, where this
    thread happens to have no core meanwhile.
    """
    data = torch.ones(1024, device=device)
    for _ in range(RING_ENTRIES):
        dist.all_reduce(data)
    tasks = Path("/proc/self/task").iterdir()
    threads = [int(task.name) for task in tasks if (task / "comm").read_text().startswith(("nccl_probe", "nccl_pace"))]
    clocks = [(~thread << 3) | 6 for thread in threads]  # Linux's ids of their CPU clocks
    longest, step_due = 0.0, 0.0
    before, used_before = time.perf_counter(), sum(map(time.clock_gettime, clocks))
    deadline = before + seconds
    while before < deadline:
        if before >= step_due:
            dist.all_reduce(data)
            optimizer.step()
            step_due = before + WATCHED_STEP
        now, used = time.perf_counter(), sum(map(time.clock_gettime, clocks))
        # The pause may fall between those two readings, so the wall clock is read again.
        longest = max(longest, min(time.perf_counter() - before, used - used_before))
        before, used_before = now, used
    return longest


if __name__ == "__main__":
    main(sys.argv[1])
