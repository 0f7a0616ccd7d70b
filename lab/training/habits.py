"""A gloo job of two ranks with the habits of training frameworks, and none of their code.

`habits.py LAUNCH CONTROL` starts its own ranks as `mp.spawn` or as Lightning does. Each trains in a side thread, as
under Ray. While CONTROL/habit names a method of Habits, rank 1 runs it. CONTROL/port holds the port of a server.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

CONTROL = Path(sys.argv[2])
HABIT = CONTROL / "habit"


def is_asked(habit):
    try:
        return dist.get_rank() == 1 and HABIT.read_text() == habit
    except OSError:
        return False


def connect():
    return socket.create_connection(("127.0.0.1", int((CONTROL / "port").read_text())))


class Habits:
    def upload(self):
        with connect() as server:
            while is_asked("upload"):
                server.sendall(bytes(20_000))
                time.sleep(0.2)

    def download(self):
        with connect() as server:
            server.sendall(b"get")
            while is_asked("download"):
                server.recv(20_000)
                time.sleep(0.1)

    def long_write(self):
        """One call that a slow reader takes in parts, as a network file system would."""
        with open(CONTROL / "fifo", "wb", buffering=0) as file:
            file.write(bytes(1 << 22))

    def dead_socket(self):
        with connect() as server:
            while is_asked("dead_socket"):
                server.settimeout(1)
                try:
                    server.recv(1)
                except TimeoutError:
                    continue


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        while is_asked("dataset"):
            time.sleep(0.2)
        return torch.ones(1)


def heartbeat():
    with connect() as logger:
        while True:
            logger.sendall(bytes(2000))
            time.sleep(1)


def train():
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=2)):
        time.sleep(0.2)
        for habit in filter(is_asked, vars(Habits)):
            getattr(Habits(), habit)()
        dist.all_reduce(batch)
        if dist.get_rank() == 0:
            print(f"step {step} loss 1.5", flush=True)


def be_rank(rank):
    torch.multiprocessing.set_start_method("fork", force=True)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    threading.Thread(target=heartbeat, daemon=True).start()
    trainer = threading.Thread(target=train)
    trainer.start()
    trainer.join()


if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["FREE_PORT"])
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(be_rank, nprocs=2)
    elif "LOCAL_RANK" in os.environ:
        be_rank(1)
    else:
        os.environ.update(NODE_RANK="0", WORLD_SIZE="2")
        subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"LOCAL_RANK": "1"})
        be_rank(0)
