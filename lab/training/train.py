"""A small real training job for drills. A file in the control folder makes one rank misbehave.

`fault` holds JSON: `id`, `ranks`, `kind`, `seconds` and `phase` (where in the step). A fault that can end does so
when its time is up or the file goes. `finish` ends the job cleanly. Each rank writes `pid.RANK` once it has
joined, and `began.ID.RANK` holds the time at which a fault began.
"""

import argparse
import ctypes
import json
import os
import random
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


class Faults:
    def __init__(self, control, rank):
        self.control, self.rank = control, rank

    def read(self):
        try:
            return json.loads((self.control / "fault").read_text())
        except (OSError, ValueError):
            return {}

    def due(self, phase):
        fault = self.read()
        if self.rank not in fault.get("ranks", ()) or fault["phase"] != phase:
            return None
        marker = self.control / f"began.{fault['id']}.{self.rank}"
        if marker.exists():  # Also after a restart.
            return None
        marker.write_text(str(time.time()))
        fault["until"] = time.monotonic() + fault["seconds"]
        return fault

    def lasts(self, fault):
        return time.monotonic() < fault["until"] and self.read().get("id") == fault["id"]

    def strike(self, phase):
        if fault := self.due(phase):
            getattr(self, fault["kind"])(fault)

    def sleep(self, fault):
        while self.lasts(fault):
            time.sleep(0.5)

    def lock(self, fault):
        held = threading.Lock()
        held.acquire()
        threading.Thread(target=lambda: (self.sleep(fault), held.release()), daemon=True).start()
        with held:
            pass

    def cpu_loop(self, fault):
        os.nice(5)  # Drills share their cores.
        while self.lasts(fault):
            sum(i * i for i in range(200_000))

    def gil(self, fault):
        ctypes.PyDLL(None).sleep(int(fault["seconds"]))

    def checkpoint(self, fault):
        while self.lasts(fault):
            torch.save(torch.zeros(65536), self.control / f"checkpoint.{self.rank}")
            time.sleep(0.2)

    def sigstop(self, fault):
        os.kill(os.getpid(), signal.SIGSTOP)

    def sigkill(self, fault):
        self._keep_sockets_open(fault)
        os.kill(os.getpid(), signal.SIGKILL)

    def exit(self, fault):
        self._keep_sockets_open(fault)
        os._exit(0)

    def crash(self, fault):
        raise RuntimeError("injected crash")

    def _keep_sockets_open(self, fault):
        """On NCCL the peers of a dead rank wait. Gloo's do too while a child still holds its sockets."""
        if dist.get_backend() == "gloo" and os.fork() == 0:
            ctypes.CDLL(None).prctl(15, b"pt_data_worker")
            self.sleep(fault)
            os._exit(0)


class Batches(torch.utils.data.Dataset):
    def __init__(self, faults):
        self.faults = faults

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if fault := self.faults.due("loader"):
            self.faults.sleep(fault)
        return torch.randn(16, generator=torch.Generator().manual_seed(index + self.faults.rank))


def hold_gil_later(faults):
    """A victim's other thread takes the GIL and keeps it, some seconds into its wait."""
    while True:
        time.sleep(0.2)
        path = faults.control / f"hold-gil.{faults.rank}"
        if path.exists():
            seconds = int(path.read_text())
            path.unlink()
            ctypes.PyDLL(None).sleep(seconds)


def make_step(layout, rank, world, device, faults, timeout):
    """Returns a function from a batch to its loss."""
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16)).to(device)
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (world,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    elif layout == "tp_dp":
        tensor_group, _ = dist.new_subgroups_by_enumeration([[r, r + 1] for r in range(0, world, 2)], timeout)
        data_group, _ = dist.new_subgroups_by_enumeration([list(range(r, world, 2)) for r in range(2)], timeout)

    def update():
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
                parameter.grad = None

    def step(batch):
        if layout == "pipeline" and rank > 0:
            dist.recv(batch, rank - 1)
        output = model(batch)
        if layout == "tp_dp":
            dist.all_reduce(output.detach().clone(), group=tensor_group)
        faults.strike("backward")
        if layout == "pipeline" and rank < world - 1:
            dist.send(output.detach(), rank + 1)
            dist.recv(torch.empty_like(output), rank + 1)
        loss = output.square().mean()
        loss.backward()
        if layout == "pipeline" and rank > 0:
            dist.send(batch, rank - 1)
        if layout == "tp_dp":
            dist.all_reduce(model[0].weight.grad, group=data_group)
        update()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("control", type=Path)
    parser.add_argument("--layout", choices=("ddp", "fsdp", "tp_dp", "pipeline"), default="ddp")
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--steps", type=int, default=10**7)
    parser.add_argument("--pace", type=float, default=0.1, help="seconds of idling in each step")
    parser.add_argument("--jitter", type=float, default=0, help="up to this many more, at random")
    parser.add_argument("--late-rank", type=int, default=-1, help="80 ms late on each step")
    parser.add_argument("--start-delay", type=float, default=0, help="on rank 0, before its first collective")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    timeout = timedelta(seconds=args.timeout)
    device = torch.device("cpu")
    if args.backend == "nccl":
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"  # Lets several ranks share one GPU.
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # The launcher's store outlives a restart, and with it the addresses of the ranks that died.
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group(args.backend, store=store, rank=rank, world_size=world, timeout=timeout)
    faults = Faults(args.control, rank)
    (args.control / f"pid.{rank}").write_text(str(os.getpid()))
    threading.Thread(target=hold_gil_later, args=(faults,), daemon=True).start()
    time.sleep(args.start_delay if rank == 0 else 0)
    torch.manual_seed(0)
    train_step = make_step(args.layout, rank, world, device, faults, timeout)
    loader = torch.utils.data.DataLoader(Batches(faults), batch_size=4, num_workers=args.workers)
    for step, batch in enumerate(loader, 1):
        faults.strike("forward")
        time.sleep(args.pace + random.uniform(0, args.jitter) + (0.08 if rank == args.late_rank else 0))
        loss = train_step(batch.to(device))
        faults.strike("reduce")
        finish = torch.tensor([float(step >= args.steps or (args.control / "finish").exists())], device=device)
        dist.all_reduce(finish)
        if rank == 0:
            print(f"step {step} loss {loss:.6f}", flush=True)
        if finish.item():
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
