"""A job that does what a probe could disturb, and prints all that it could notice of one.

The first argument names a trouble to arrange first, such as a change to torch's private API, or is `plain`.
"""

import errno
import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def train(name, steps, workers=0):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.randn(steps * 4, 8) + dist.get_rank()
    losses = []
    for batch in torch.utils.data.DataLoader(data, batch_size=4, num_workers=workers):
        optimizer.zero_grad()
        loss = torch.nn.functional.dropout(model(batch)).tanh().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        time.sleep(0.03)
    print(name, hashlib.sha256(repr(losses).encode()).hexdigest())


def backend_threads():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


def join(folder, attempt):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store{attempt}", rank=rank, world_size=2)


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def main(change, folder):
    native = torch._C._distributed_c10d
    if change == "raises":
        native._dump_fr_trace = lambda: None
    elif change == "garbage":
        native._dump_fr_trace = lambda *_: b"\x80\x02]q\x00."
    elif change == "missing":
        del native._dump_fr_trace
    elif change == "full":
        os.pwrite = no_space
    join(folder, 0)
    train("first", 80, workers=1)
    sys.stdout.flush()
    if os.fork() == 0:
        import atexit

        atexit._run_exitfuncs()
        os._exit(7)
    print("child", os.waitstatus_to_exitcode(os.wait()[1]))
    for _ in range(10):
        group = dist.new_group([0, 1])
        dist.barrier(group)
        dist.destroy_process_group(group)
    del group
    signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
    os.kill(os.getpid(), signal.SIGUSR1)
    dist.destroy_process_group()
    time.sleep(1)
    print("threads", [thread.name for thread in threading.enumerate()], backend_threads())
    join(folder, 1)
    train("second", 40)
    time.sleep(4)  # Long enough to count as frozen.
    raise ValueError("the job's own error")


if __name__ == "__main__":
    main(*sys.argv[1:])
