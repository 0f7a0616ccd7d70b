"""A job that does what a probe could disturb, and prints all that it could notice of one.

After the backend, an argument names a trouble to arrange first, such as a change to torch's private API; or a
signal for each rank, to end by; or is `plain`.
"""

import ctypes
import errno
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

BACKEND, RANK = sys.argv[1], int(os.environ["RANK"])
DEVICE = torch.device("cpu")
if BACKEND == "nccl":
    os.environ["NCCL_HOSTID"] = f"rank{RANK}"  # Lets the ranks share one GPU.
    # Not GPU 0 where there are others, since that is where a careless thread would open a context.
    DEVICE = torch.device("cuda", (RANK + 1) % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
    os.environ["LOCAL_RANK"] = str(DEVICE.index)  # nccl2 takes its GPU from this.


def train(name, steps, workers=0):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.randn(steps * 4, 8) + dist.get_rank()
    losses = []
    for batch in torch.utils.data.DataLoader(data, batch_size=4, num_workers=workers):
        optimizer.zero_grad()
        loss = torch.nn.functional.dropout(model(batch.to(DEVICE))).tanh().square().mean()
        loss.backward()
        optimizer.step()
        total = torch.full((1,), float(len(losses) + RANK), device=DEVICE)
        dist.all_reduce(total)
        # The stand-in reduces, but computes no loss.
        losses.append((total.item(), "STANDIN_DIR" in os.environ or loss.item()))
        time.sleep(0.03)
    print(name, hashlib.sha256(repr(losses).encode()).hexdigest())


def backend_threads():
    return sum(
        name.read_text().startswith(("gloo", "pt_gloo", "pt_nccl")) for name in Path("/proc/self/task").glob("*/comm")
    )


def join(folder, attempt):
    dist.init_process_group(BACKEND, init_method=f"file://{folder}/store{attempt}", rank=RANK, world_size=2)


def gpus_with_a_context():
    """As the driver tells it. A careless thread of the probe's would add one."""
    if BACKEND != "nccl":
        return []
    get_state, flags, active = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState, ctypes.c_uint(), ctypes.c_int()
    gpus = range(torch.cuda.device_count())
    return [gpu for gpu in gpus if get_state(gpu, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value]


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def end_by_signal(name):
    """It comes from outside, while the main thread is in a system call that only a signal can end."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(3))
    sys.stdout.flush()
    sender = subprocess.Popen(["sh", "-c", f"sleep 4; kill -s {name[3:]} $PPID"])
    sender.returncode = 0  # or Python would warn that it has not been waited for
    os.read(os.pipe()[0], 1)


def main(change, folder):
    native = torch._C._distributed_c10d
    for dump in {"_dump_nccl_trace", "_dump_fr_trace"} & {*vars(native)}:
        if change == "raises":
            setattr(native, dump, lambda: None)
        elif change == "garbage":
            setattr(native, dump, lambda *_, **__: b"\x80\x02]q\x00.")
        elif change == "missing":
            delattr(native, dump)
    if change == "full":
        os.pwrite = no_space
    join(folder, 0)
    if change.startswith("SIG"):
        train("before", 40)
        end_by_signal(change.split(",")[RANK])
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
    print("contexts", gpus_with_a_context())
    raise ValueError("the job's own error")


if __name__ == "__main__":
    main(*sys.argv[2:])
