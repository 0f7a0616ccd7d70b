import deepspeed
import torch
import workload

deepspeed.init_distributed("gloo")
model = workload.Model()
config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}, "zero_allow_untested_optimizer": True}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.01), config=config)


def optimise(loss):
    engine.backward(loss)
    engine.step()


workload.plain_loop(engine, optimise, lambda step: engine.save_checkpoint(workload.control("output")))
