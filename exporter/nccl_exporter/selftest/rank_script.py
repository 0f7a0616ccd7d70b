"""One rank of a selftest job. It runs in the user's Python, which may be 3.8, and imports nothing of this project.

Each line of input is an order: the name of a method of `Rank`, and its arguments. Each answer is a line of JSON on
the descriptor that the first argument names.
"""

from __future__ import annotations

import json
import os
import platform
import signal
import sys
import time
from datetime import timedelta
from typing import Any

# At least a minute at any GPU's clock. It ends by itself, so that a GPU is never left hung.
_HUNG_KERNEL_CYCLES = 180_000_000_000
_STEP_SECONDS = 0.01


class Rank:
    def __init__(self) -> None:
        import torch
        import torch.distributed

        self.torch, self.dist = torch, torch.distributed
        self.number, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.counts = {"world": 0, "second": 0}

    def survey(self) -> dict[str, Any]:
        torch, dist = self.torch, self.dist
        if not dist.is_available():
            raise SystemExit("this build of PyTorch has no torch.distributed")
        gpus = torch.cuda.device_count() if torch.cuda.is_available() and dist.is_nccl_available() else 0
        return {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "gpus": gpus,
            "gpu_model": torch.cuda.get_device_name(0) if gpus else None,
        }

    def join(self, backend: str, store: str) -> dict[str, Any]:
        torch, dist = self.torch, self.dist
        self.device = torch.device("cuda", self.number) if backend == "nccl" else torch.device("cpu")
        uuid = None
        if backend == "nccl":
            torch.cuda.set_device(self.device)
            uuid = getattr(torch.cuda.get_device_properties(self.device), "uuid", None)
        dist.init_process_group(backend, store=dist.FileStore(store, self.size), rank=self.number, world_size=self.size)
        self.groups = {"world": dist.group.WORLD}
        self.data = torch.ones(1024, device=self.device)
        self.reduce()
        return {"backend": self.groups["world"]._get_backend(self.device).name(), "uuid": uuid and f"GPU-{uuid}"}

    def add_group(self, timeout: float) -> None:
        self.groups["second"] = self.dist.new_group(list(range(self.size)), timeout=timedelta(seconds=timeout))
        self.reduce("second")

    def reduce(self, group: str = "world") -> None:
        self.dist.all_reduce(self.data, op=self.dist.ReduceOp.MAX, group=self.groups[group])
        self.counts[group] += 1
        self.data[0].item()

    def steps(self, count: int) -> float:
        """Returns the mean time of a step, half of which is busy Python."""
        began = time.perf_counter()
        for _ in range(count):
            sum(range(300_000))
            time.sleep(_STEP_SECONDS / 2)
            self.reduce()
        return (time.perf_counter() - began) / count

    def mixed_steps(self, count: int) -> dict[str, int]:
        """Collectives in two groups, with sends among them. Returns how many collectives each group has completed."""
        for step in range(count):
            self.steps(1)
            if step % 3 == 0:
                self.reduce("second")
            if self.size > 1 and self.number < 2:
                transfer = self.dist.recv if self.number else self.dist.send
                transfer(self.data, 1 - self.number)
        self.reduce()
        return self.counts

    def sleep_until_signalled(self, culprit: int, group: str) -> None:
        woken: list[object] = []
        signal.signal(signal.SIGUSR1, lambda *_: woken.append(True))
        while self.number == culprit and not woken:
            time.sleep(0.2)
        self.reduce(group)

    def make_odd_call(self, culprit: int) -> None:
        if self.device.type == "cuda":
            # Calls that differ may crash once they run, so a kernel keeps them waiting.
            self.torch.cuda._sleep(_HUNG_KERNEL_CYCLES)
            self.dist.all_reduce(self.data[4:] if self.number == culprit else self.data, op=self.dist.ReduceOp.MAX)
            self.data[0].item()
        elif self.number == culprit:
            self.dist.barrier()
        else:
            self.reduce()

    def hang_kernel(self, culprit: int, group: str) -> None:
        if self.number == culprit:
            self.torch.cuda._sleep(_HUNG_KERNEL_CYCLES)
        self.reduce(group)


def main() -> None:
    rank = Rank()
    with open(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(rank, name)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
