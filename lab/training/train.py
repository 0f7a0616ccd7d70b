"""A small real training job for drills. A file in the control folder makes one rank misbehave.

`fault` holds JSON: `id`, `ranks`, `kind`, `seconds`, `phase` (where in the step) and the earliest `step`. A fault
that can end does so when its time is up or the file goes. `finish` ends the job cleanly. Each rank writes
`joining.RANK` before it joins and `pid.RANK` once it has, and `began.ID.RANK` holds the time at which a fault began.
"""

import argparse
import ctypes
import json
import os
import pdb
import queue
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from layouts import Layouts

SYNCS = ("end", "early", "never", "rank0")


class Faults:
    def __init__(self, control, rank, device):
        self.control, self.rank, self.device = control, rank, device
        self.step = 0

    def read(self):
        try:
            return json.loads((self.control / "fault").read_text())
        except (OSError, ValueError):
            return {}

    def due(self, phase):
        fault = self.read()
        if self.rank not in fault.get("ranks", ()) or fault["phase"] != phase or self.step < fault["step"]:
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
        self._once_over(fault, held.release)
        with held:
            pass

    def _once_over(self, fault, action):
        threading.Thread(target=lambda: (self.sleep(fault), action()), daemon=True).start()

    def idle(self, fault):
        requests = queue.Queue()
        self._once_over(fault, lambda: requests.put(None))
        requests.get()

    def rollout(self, fault):
        trainer, generator = socket.socketpair()
        self._once_over(fault, generator.close)
        with trainer:
            trainer.recv(1)

    def debugger(self, fault):
        prompt, keyboard = os.pipe()
        self._once_over(fault, lambda: (os.write(keyboard, b"continue\n"), os.close(keyboard)))
        with open(prompt) as stdin, open(os.devnull, "w") as stdout:
            pdb.Pdb(stdin=stdin, stdout=stdout, nosigint=True).set_trace()
            time.sleep(0)  # The prompt comes here.

    def sleep_and_poll(self, fault):
        """The first of its ranks is to write a file that the others wait for."""
        done = self.control / f"done.{fault['id']}"
        if self.rank == fault["ranks"][0]:
            self.sleep(fault)
            done.touch()
        while not done.exists():
            time.sleep(0.5)

    def own_thread(self, fault):
        def write_checkpoint():
            while self.lasts(fault):
                time.sleep(0.5)

        with ThreadPoolExecutor() as pool:
            pool.submit(write_checkpoint).result()

    def cpu_loop(self, fault):
        os.nice(5)  # Drills share their cores.
        while self.lasts(fault):
            sum(i * i for i in range(200_000))

    def gil(self, fault):
        signal.signal(signal.SIGCONT, lambda *_: None)  # A handler lets the signal end the sleep.
        ctypes.PyDLL(None).sleep(int(fault["seconds"]))

    def checkpoint(self, fault):
        while self.lasts(fault):
            torch.save(torch.zeros(65536), self.control / f"checkpoint.{self.rank}")
            time.sleep(0.2)

    def upload(self, fault):
        with socket.create_connection(("127.0.0.1", int((self.control / "port").read_text()))) as store:
            while self.lasts(fault):
                store.sendall(bytes(80_000))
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

    def crash_tidily(self, fault):
        try:
            self.crash(fault)
        finally:
            dist.destroy_process_group()

    def evaluate(self, fault):
        while self.lasts(fault) and self.device.type == "cpu":
            torch.ones(128, 128) @ torch.ones(128, 128)
            sum(i * i for i in range(100_000))
            time.sleep(0.03)
        while self.lasts(fault):
            for _ in range(500):
                torch.cuda._sleep(4_000_000)
            torch.cuda.synchronize()

    # Each of these is a branch that only some ranks take. The others' next call in the world reduces one float.
    def odd_op(self, fault):
        dist.broadcast(torch.ones(1, device=self.device), 0)

    def odd_size(self, fault):
        dist.all_reduce(torch.ones(7, device=self.device))

    def odd_type(self, fault):
        dist.all_reduce(torch.ones(1, dtype=torch.bfloat16, device=self.device))

    def odd_order(self, fault):
        dist.all_reduce(torch.ones(1, device=self.device))

    def sleep_locked(self, fault):
        time.sleep(1)
        for gpu in set(range(torch.cuda.device_count())) - {torch.cuda.current_device()}:
            Path(os.environ["STANDIN_DIR"], f"driver.{gpu}").touch()
        self.sleep(fault)

    def network(self, fault):
        Path(os.environ["STANDIN_DIR"], "network").touch()

    def _device_fault(self, fault):
        Path(os.environ["STANDIN_DIR"], f"{fault['kind']}.{torch.cuda.current_device()}").touch()

    hang = slow = error = driver = _device_fault

    def idle_driver(self, fault):
        """The watchdog has retired all work by then, so only the host's next call meets the fault."""
        torch.cuda.synchronize()
        time.sleep(1)
        self.driver({**fault, "kind": "driver"})
        torch.ones(1, device=self.device).item()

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


def dump_recorder(device):
    native, name = torch._C._distributed_c10d, dist.group.WORLD._get_backend(device).name()
    return native._dump_nccl_trace(True, False) if name == "nccl" else native._dump_fr_trace(True, False, backend=name)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("control", type=Path)
    parser.add_argument("--layout", default="ddp", help="a method of Layouts")
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--steps", type=int, default=10**7)
    parser.add_argument("--pace", type=float, default=0.1, help="seconds of idling in each step")
    parser.add_argument("--jitter", type=float, default=0, help="up to this many more, at random")
    parser.add_argument("--compute", type=float, default=0, help="seconds of kernels in each step")
    parser.add_argument("--launch", type=float, default=0, help="seconds that the host takes over each kernel")
    parser.add_argument("--sync", choices=SYNCS, default="end", help="when the host awaits the GPU")
    parser.add_argument("--eager", action="store_true", help="pass device_id=")
    parser.add_argument("--first-gpu", type=int, default=0)
    parser.add_argument("--change-at", type=int, default=0, help="the step at which a late_ layout uses its new group")
    parser.add_argument("--late-rank", type=int, default=-1, help="0.1 s late on each step")
    parser.add_argument("--start-delay", type=float, default=0, help="before the slow starter's first collective")
    parser.add_argument("--join-delay", type=float, default=0, help="before it makes its process group")
    parser.add_argument("--slow-starter", type=int, default=0, help="-1 for every rank")
    parser.add_argument("--save-trace", action="store_true", help="write NCCL's recorder at the end")
    parser.add_argument("--quit", action="store_true", help="exit with 0 at the end, and leave the groups as they are")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    timeout = timedelta(seconds=args.timeout)
    device = torch.device("cpu")
    if "nccl" in args.backend:
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"  # Lets several ranks share one GPU.
        device = torch.device("cuda", (args.first_gpu + int(os.environ["LOCAL_RANK"])) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # nccl2 takes its GPU from this.
    time.sleep(args.join_delay if int(os.environ["RANK"]) == args.slow_starter else 0)
    # The launcher's store outlives a restart, and with it the addresses of the ranks that died.
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    (args.control / f"joining.{rank}").touch()
    eager = {"device_id": device} if args.eager else {}
    dist.init_process_group(args.backend, store=store, rank=rank, world_size=world, timeout=timeout, **eager)
    faults = Faults(args.control, rank, device)
    (args.control / f"pid.{rank}").write_text(str(os.getpid()))
    threading.Thread(target=hold_gil_later, args=(faults,), daemon=True).start()
    time.sleep(args.start_delay if args.slow_starter in (rank, -1) else 0)
    torch.manual_seed(0)
    train_step = getattr(Layouts(args, device, faults, timeout), args.layout)()
    loader = torch.utils.data.DataLoader(Batches(faults), batch_size=4, num_workers=args.workers)
    for step, batch in enumerate(loader, 1):
        faults.step = step
        faults.strike("forward")
        time.sleep(args.pace + random.uniform(0, args.jitter) + (0.1 if rank == args.late_rank else 0))
        uneven = faults.due("batch")
        for _ in range({"batch_more": 2, "batch_less": 0}[uneven["kind"]] if uneven else 1):
            loss = train_step(batch.to(device, non_blocking=args.sync == "rank0"), step)
        faults.strike("reduce")
        finish = torch.full((1,), float(step >= args.steps or (args.control / "finish").exists()), device=device)
        dist.all_reduce(finish)
        runs_ahead = args.sync == "never" or (args.sync == "rank0" and rank != 0)
        shown, is_last = (1.0, step >= args.steps) if runs_ahead else (loss.item(), finish.item())
        if "STANDIN_DIR" in os.environ:
            shown = 1.0  # The stand-in computes no loss, and the memory that it leaves may read as NaN.
        if rank == 0:
            print(f"step {step} loss {shown:.6f}", flush=True)
        if is_last:
            break
    if args.save_trace:
        (args.control / f"trace_rank_{rank}").write_bytes(dump_recorder(device))
    if args.quit:
        os._exit(0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
