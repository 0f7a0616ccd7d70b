"""A job of four ranks that becomes slower on command.

`slowdown` in the control folder holds JSON: `how`, `ranks` (none for a random rank in each step) and `extra`, the
seconds that it is to add to a step. Rank 0 prints the time at which each step ended.
"""

import argparse
import gc
import json
import math
import os
import random
import select
import socket
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

HOST_SECONDS, COMPUTE_SECONDS, MICRO_BATCHES = 0.03, 0.24, 4
STAND_IN_COLLECTIVE_SECONDS = 0.002
PAYLOAD_BYTES = 1 << 19
SO_MAX_PACING_RATE = 47


class Slowdown:
    def __init__(self, control, rank):
        self._path, self._rank = control / "slowdown", rank
        self.read(0)

    def read(self, step):
        self.step, self._told = step, {}
        with suppress(OSError, ValueError):
            self._told = json.loads(self._path.read_text())

    @property
    def slows_all(self):
        return len(self._told.get("ranks", ())) == 4

    def extra(self, how):
        if self._told.get("how") != how:
            return 0
        return self._told["extra"] * (self._rank in (self._told["ranks"] or [random.Random(self.step).randrange(4)]))

    def collection(self):
        """A full collection takes a while, so it comes only every few steps."""
        if self._told.get("how") != "gc":
            return 0
        every = math.ceil(0.3 / self._told["extra"])
        ranks = self._told["ranks"] or [self.step // every % 4]
        return every * self._told["extra"] * (self.step % every == 0 and self._rank in ranks)

    def batch_seconds(self):
        """A worker runs ahead, so it must take longer than a whole step."""
        return self._told["step"] + self.extra("loader") if self.extra("loader") else 0


def augment(seconds):
    time.sleep(seconds)


def tokenize(seconds):
    """In a call that the probe cannot tell from a wait for the GPU."""
    select.select([], [], [], seconds)


def decode(seconds):
    time.sleep(seconds)
    return torch.ones(16)


def collect_garbage(seconds):
    end = time.monotonic() + seconds - 0.04
    while time.monotonic() < end:
        gc.collect()


def compute(seconds, device):
    if device.type == "cpu":
        time.sleep(seconds)
    else:
        torch.cuda._sleep(int(seconds * 1e9))


class Batches(torch.utils.data.Dataset):
    def __init__(self, slowdown):
        self._slowdown = slowdown

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        self._slowdown.read(index)
        return decode(self._slowdown.batch_seconds())


class Network:
    """Gloo's sockets are paced by the kernel. The stand-in's collectives take a fixed time, so it makes more."""

    def __init__(self, device):
        self._payload, self._extra = torch.ones(PAYLOAD_BYTES // 4, device=device), 0

    def exchange(self, extra):
        if self._payload.is_cuda:
            for _ in range(round(extra / STAND_IN_COLLECTIVE_SECONDS)):
                dist.all_reduce(self._payload[:1], op=dist.ReduceOp.MAX)
        elif extra != self._extra:
            self._extra = extra
            self._pace(int(1.5 * PAYLOAD_BYTES / extra) if extra else -1)
        dist.all_reduce(self._payload, op=dist.ReduceOp.MAX)

    @staticmethod
    def _pace(bytes_per_second):
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    with socket.socket(fileno=os.dup(int(name))) as own:
                        own.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, bytes_per_second)


def data_parallel(model, layout, device):
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh(device.type, (4,)))

    def step(batch, slowdown):
        if extra := slowdown.extra("host"):
            augment(extra)
        if extra := slowdown.extra("library"):
            tokenize(extra)
        compute(COMPUTE_SECONDS + slowdown.extra("compute"), device)
        model(batch).square().mean().backward()

    return step


def pipelined(model, layout, device):
    """`pipeline` is two replicas of two stages, each with a group of its own. `chain` is four stages in the world's."""
    rank, apart, group, replicas = dist.get_rank(), 1, None, None
    if layout == "pipeline":
        apart, group = 2, dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
        replicas = dist.new_subgroups(2)[0]
    slots = MICRO_BATCHES + 4 // apart - 1

    def step(batch, slowdown):
        # Where every stage is slower, the first micro-batch's way through them is too.
        shares = slots if slowdown.slows_all else MICRO_BATCHES
        for _ in range(MICRO_BATCHES):
            if rank >= apart:
                dist.recv(batch, rank - apart, group=group)
            if extra := slowdown.extra("host"):
                batch[0, 0].item()
                augment(extra / shares)
            compute(COMPUTE_SECONDS / slots + slowdown.extra("compute") / shares, device)
            if rank + apart < 4:
                dist.send(batch, rank + apart, group=group)
        model(batch).square().mean().backward()
        if replicas:
            dist.all_reduce(model.weight.grad, group=replicas)

    return step


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("control", type=Path)
    parser.add_argument("--layout", choices=("ddp", "fsdp", "pipeline", "chain"))
    parser.add_argument("--backend")
    parser.add_argument("--first-gpu", type=int, default=0)
    args = parser.parse_args()
    device = torch.device("cpu")
    if args.backend == "nccl":
        device = torch.device("cuda", args.first_gpu + int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # nccl2 takes its GPU from this.
    dist.init_process_group(args.backend)
    slowdown, network = Slowdown(args.control, dist.get_rank()), Network(device)
    model = torch.nn.Linear(16, 16).to(device)
    train = (data_parallel if args.layout in ("ddp", "fsdp") else pipelined)(model, args.layout, device)
    optimizer, done = torch.optim.SGD(model.parameters(), lr=0.01), torch.zeros(1, device=device)
    for step, batch in enumerate(torch.utils.data.DataLoader(Batches(slowdown), num_workers=1), 1):
        slowdown.read(step)
        time.sleep(HOST_SECONDS)
        collect_garbage(slowdown.collection())
        train(batch.to(device), slowdown)
        network.exchange(slowdown.extra("network"))
        optimizer.step()
        optimizer.zero_grad()
        done.item()
        if dist.get_rank() == 0:
            print(f"step {step} loss 1.0 at {time.time():.3f}", flush=True)


if __name__ == "__main__":
    main()
