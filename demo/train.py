"""A DDP job that knows nothing of the exporter. Rank 1's data is slow to decode, and in the end rank 2 hangs.

It needs only torch, and uses no GPU. Run it with four ranks: torchrun --standalone --nproc-per-node=4 train.py
"""

import argparse
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

SLOW_RANK, HUNG_RANK = 1, 2


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return decode()


def decode() -> torch.Tensor:
    time.sleep(0.12 if dist.get_rank() == SLOW_RANK else 0.001)
    return torch.randn(32)


def upload_metrics() -> None:
    time.sleep(3600)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hang-on", metavar="FILE", help="hang once this file exists, and not at step 100")
    parser.add_argument("--timeout", type=float, default=600, help="of a collective, in seconds")
    args = parser.parse_args()
    dist.init_process_group("gloo", timeout=timedelta(seconds=args.timeout))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples()), 1):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        time.sleep(0.15)  # in place of a large model's work
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 5 == 0:
            print(f"step {step} | loss {loss.item():.4f}", flush=True)
        if dist.get_rank() == HUNG_RANK and (os.path.exists(args.hang_on) if args.hang_on else step == 100):
            upload_metrics()


if __name__ == "__main__":
    main()
