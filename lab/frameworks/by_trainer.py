import workload
from transformers import Trainer, TrainerCallback, TrainingArguments


class Controlled(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = workload.is_finished()

    def on_save(self, *_, **__):
        workload.control("saved").touch()


arguments = TrainingArguments(
    output_dir=str(workload.control("output")),
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=5000,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=1,
    dataloader_num_workers=1,
    logging_steps=5,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    report_to=[],
)
data = {"train_dataset": workload.Samples(10**5), "eval_dataset": workload.Samples(12)}
trainer = Trainer(workload.Model(), arguments, callbacks=[Controlled()], **data)
trainer.train()
trainer.evaluate()
