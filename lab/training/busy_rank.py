"""A one-rank DDP job that takes a turn for each line of input. Its Python is busy: the worst case for the GIL."""

import gc
import os
import sys
import time

import torch
import torch.distributed as dist

TURN_STEPS = 10


def main(backend):
    device = "cuda" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(24))).to(device)
    model, batch = (
        torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.5),
        torch.ones(32, 128, device=device),
    )
    optimizer, turns = torch.optim.SGD(model.parameters(), lr=0), []
    for line in sys.stdin:
        if line == "measure\n":
            time_the_probes_turns(turns)
        started = time.perf_counter()
        for _ in range(TURN_STEPS):
            model(batch).sum().backward()
        optimizer.step()  # The probe measures no single step that is as quick as one of those passes.
        print((time.perf_counter() - started) / TURN_STEPS, flush=True)
    if turns:
        print(max(turns), flush=True)
    os._exit(0)


def time_the_probes_turns(seconds):
    """All that either thread does between two of its sleeps, which no single pause can exceed."""
    [loop] = [thing for thing in gc.get_objects() if type(thing).__module__ == "nccl_probe.loop"]

    def timed(turn):
        def timed_turn(*now):
            started = time.thread_time()
            result = turn(*now)
            seconds.append(time.thread_time() - started)
            return result

        return timed_turn

    loop._turn, loop.probe.pace.look = timed(loop._turn), timed(loop.probe.pace.look)


if __name__ == "__main__":
    main(sys.argv[1])
