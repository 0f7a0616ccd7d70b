"""An ordinary DDP job that knows nothing of the exporter. Rank 2 hangs while it loads a batch."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from tqdm import tqdm

HANG_AT_STEP = 100
TIMEOUT = timedelta(seconds=25)


def load_batch(step: int) -> torch.Tensor:
    if step == HANG_AT_STEP and dist.get_rank() == 2:
        time.sleep(3600)
    time.sleep(0.1)
    return torch.randn(8, 32)


def main() -> None:
    dist.init_process_group("gloo", timeout=TIMEOUT)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in tqdm(range(1000), desc="Training", disable=dist.get_rank() != 0):
        optimizer.zero_grad()
        model(load_batch(step)).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    main()
