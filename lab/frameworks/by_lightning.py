import os

import lightning
import torch
import workload
from lightning.pytorch.callbacks import TQDMProgressBar


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = workload.Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch)["loss"], sync_dist=True)

    def on_train_batch_end(self, *_):
        self.trainer.should_stop = workload.is_finished()

    def on_save_checkpoint(self, checkpoint):
        workload.control("saved").touch()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=500,
    limit_train_batches=20,
    default_root_dir=workload.control("output"),
    callbacks=[TQDMProgressBar()] if os.environ.get("BAR") == "tqdm" else [],
)
trainer.fit(Module(), workload.loader(10**4), workload.loader(24))
