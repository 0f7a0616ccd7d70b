"""What the frameworks' jobs share: data, a model, and the moments at which a test steps in.

A test writes files into $CONTROL. Rank 1 hangs while `hang-step` or `hang-dataset` exists. Rank 0 uploads once, to the
port that `upload` holds. `finish` ends the training.
"""

import os
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

UPLOAD_SECONDS = 55


def control(name):
    return Path(os.environ["CONTROL"], name)


def holds(name, rank):
    if rank != 1 or not control(name).exists():
        return False
    if not control(f"{name}.began").exists():
        control(f"{name}.began").touch()
    return True


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        while self.count > 100 and holds("hang-dataset", dist.get_rank()):
            time.sleep(0.2)
        return {"inputs": torch.randn(8), "labels": torch.randn(1)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, inputs, labels):
        time.sleep(0.15)
        while self.training and holds("hang-step", dist.get_rank()):
            time.sleep(0.2)
        return {"loss": (self.layer(inputs) - labels).square().mean()}


def upload_if_asked():
    """From memory, at 400 kB/s, while the other rank goes on to its next collective."""
    if dist.get_rank() == 0 and control("upload").exists() and not control("uploaded").exists():
        with socket.create_connection(("127.0.0.1", int(control("upload").read_text()))) as store:
            for _ in range(UPLOAD_SECONDS * 10):
                store.sendall(bytes(40_000))
                time.sleep(0.1)
        control("uploaded").touch()


def is_finished():
    """Called once a step, on all ranks."""
    upload_if_asked()
    control(f"stepped.{dist.get_rank()}").touch()
    with control(f"steps.{dist.get_rank()}").open("a") as steps:
        print(time.time(), file=steps)
    flag = torch.tensor(float(control("finish").exists()))
    dist.all_reduce(flag)
    return bool(flag)


def loader(count):
    return torch.utils.data.DataLoader(Samples(count), batch_size=2, num_workers=1)


def plain_loop(model, optimise, save):
    for step, batch in enumerate(loader(10**6), 1):
        loss = model(**batch)["loss"]
        optimise(loss)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
        if step % 20 == 0:
            with torch.no_grad():
                dist.all_reduce(sum(model(**each)["loss"] for each in loader(12)))
            save(step)
            control("saved").touch()
        if is_finished():
            return


def with_sgd(model):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

    def optimise(loss):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return optimise
