import tempfile

import ray
import ray.train.torch
import torch
import workload


def train():
    model = ray.train.torch.prepare_model(workload.Model())

    def save(step):
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            ray.train.report({"step": step}, checkpoint=ray.train.Checkpoint.from_directory(folder))

    workload.plain_loop(model, workload.with_sgd(model), save)


with tempfile.TemporaryDirectory() as scratch:
    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=10**8, _temp_dir=scratch)
    ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(workload.control("output"))),
    ).fit()
    ray.shutdown()
