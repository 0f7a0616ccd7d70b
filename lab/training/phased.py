"""A job of four ranks that goes through every phase, and writes down when. It is run twice.

The first attempt saves, waits for data, evaluates and then hangs until it is killed. The second resumes from the save.
`phases` in the control folder gets a line of JSON for each stretch that was not plain training.
"""

import argparse
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

STEP_SECONDS = 0.2
SAVER, EVALUATOR, HANGER, READER = 0, 1, 2, 3


class Schedule:
    def __init__(self):
        parser = argparse.ArgumentParser()
        parser.add_argument("control", type=Path)
        parser.add_argument("--backend", default="gloo")
        parser.add_argument("--first-gpu", type=int, default=0)
        parser.add_argument("--seconds", type=float, help="of each phase")
        parser.add_argument("--resume", action="store_true")
        parser.add_argument("--no-optimizer", action="store_true")
        self.args = parser.parse_args()
        self.rank, self.seconds = int(os.environ["RANK"]), self.args.seconds
        steps = round(self.seconds / STEP_SECONDS)
        self.saved_step, self.hung_step, self.last_step = steps, 2 * steps, 2 * steps + steps // 2
        self.evaluated_step, self._starved_step = steps // 2, steps // 4
        self._stepped_at = None
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        self._born = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")

    def note(self, phase, began):
        with (self.args.control / "phases").open("a") as file:
            print(json.dumps([phase, began, time.time()]), file=file)

    @contextmanager
    def spending(self, phase):
        began = time.time()
        yield
        self.note(phase, began)

    def read_batch(self, step):
        """One batch is very late, and then many are a little late."""
        late = step - self._starved_step
        if self.rank == READER and 0 <= late <= 10:
            with self.spending("waiting"):
                time.sleep(self.seconds / (20 if late else 2))

    def end_step(self, step):
        if self.rank == 0 and self._stepped_at is None:
            self.note("starting", self._born)
        self._stepped_at = self._stepped_at or time.time()
        if self.rank == 0 and self.args.resume and step == self.hung_step:
            self.note("redone", self._stepped_at)
        if self.rank == HANGER and not self.args.resume and step == self.hung_step:
            self.note("stalled", time.time())
            time.sleep(3600)


class Batches(torch.utils.data.Dataset):
    def __init__(self, schedule):
        self._schedule = schedule

    def __getitem__(self, step):
        self._schedule.read_batch(step)
        return step


def save_checkpoint(model, path, seconds):
    ends = time.time() + seconds
    while time.time() < ends:
        torch.save([model.state_dict(), torch.zeros(50_000)], path)
        time.sleep(0.1)


def evaluate(seconds):
    ends = time.time() + seconds
    while time.time() < ends:
        sum(range(1_000_000))
        time.sleep(0.05)


def main():
    schedule = Schedule()
    args, device = schedule.args, torch.device("cpu")
    time.sleep(schedule.seconds / 2)
    if args.backend == "nccl":
        device = torch.device("cuda", args.first_gpu + int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # nccl2 takes its GPU from this.
    dist.init_process_group(args.backend)
    model, loss = torch.nn.Linear(4, 4), torch.zeros(1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # Weights are often sent round piece by piece, which is no training yet.
    for _ in range(10):
        time.sleep(schedule.seconds / 20)
        if not args.no_optimizer:
            dist.broadcast(loss, 0)
    steps = range(schedule.saved_step + 1 if args.resume else 1, schedule.last_step + 1)
    for step in torch.utils.data.DataLoader(Batches(schedule), batch_size=None, sampler=steps):
        time.sleep(STEP_SECONDS)
        dist.all_reduce(loss)
        loss.item()
        if not args.no_optimizer:
            optimizer.step()
        if schedule.rank == 0 and step % 10 == 0:
            print(f"step {step} loss 1.0", flush=True)
        schedule.end_step(step)
        if (step, schedule.rank) == (schedule.evaluated_step, EVALUATOR):
            with schedule.spending("paused"):
                evaluate(schedule.seconds)
        if (step, schedule.rank) == (schedule.saved_step, SAVER):
            with schedule.spending("checkpointing"):
                save_checkpoint(model, args.control / "model.pt", schedule.seconds)
    dist.destroy_process_group()
    time.sleep(2)  # as long as an interpreter takes to unload torch, which a forked rank skips


if __name__ == "__main__":
    main()
