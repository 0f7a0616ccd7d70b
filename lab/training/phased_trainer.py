"""The schedule of phased.py under Trainer, which evaluates, saves real checkpoints and resumes by itself."""

import time

import torch
from phased import STEP_SECONDS, Schedule
from transformers import Trainer, TrainerCallback, TrainingArguments

SAVES, EVALUATED_BATCHES = 12, 20
schedule = Schedule()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.ballast = torch.nn.Parameter(torch.zeros(150_000_000), requires_grad=False)

    def forward(self, inputs, labels):
        time.sleep(STEP_SECONDS if self.training else schedule.seconds / EVALUATED_BATCHES)
        return {"loss": (self.layer(inputs) - labels).square().mean()}


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self._count, self._read = count, 0

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        self._read += 1
        if not schedule.args.resume and self._count > 1000:
            schedule.read_batch(self._read)
        return {"inputs": torch.ones(4), "labels": torch.ones(1)}


class Scheduled(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        step = state.global_step
        schedule.end_step(step)
        steps_left, every = schedule.saved_step - step, schedule.saved_step // (2 * SAVES)
        control.should_save = steps_left in range(0, SAVES * every, every)
        control.should_evaluate = step == schedule.evaluated_step
        self._stepped_at = time.time()

    def on_evaluate(self, *_, **__):
        self._note("paused")

    def on_save(self, *_, **__):
        self._note("checkpointing")

    def _note(self, phase):
        if schedule.rank == 0:
            schedule.note(phase, self._stepped_at)


arguments = TrainingArguments(
    output_dir=str(schedule.args.control / "output"),
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=schedule.last_step,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    logging_steps=10,
    save_strategy="no",
    save_total_limit=1,
    report_to=[],
)
data = {"train_dataset": Samples(10**5), "eval_dataset": Samples(4 * EVALUATED_BATCHES)}
Trainer(Model(), arguments, callbacks=[Scheduled()], **data).train(resume_from_checkpoint=schedule.args.resume)
