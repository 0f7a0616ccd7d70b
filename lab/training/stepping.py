"""Optimizers that step in awkward ways. It prints what each way did, and how many steps the probe counted in it."""

import gc
import json
import sys
import warnings

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

STEPS = 40


def train(model, optimizers, step=None, accumulated=1):
    for _ in range(STEPS):
        for _ in range(accumulated):
            model(torch.ones(4)).square().sum().backward()
        for optimizer in optimizers:
            (step or optimizer.step)()
        model.zero_grad(set_to_none=False)


def accumulation(model):
    train(model, [torch.optim.AdamW(model.parameters())], accumulated=4)


def several_optimizers(model):
    train(model, [torch.optim.AdamW([model.weight]), torch.optim.SGD([model.bias], lr=0.01)])


def an_optimizer_inside_another(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    train(model, [ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)])


def compiled_model(model):
    train(torch.compile(model, backend="aot_eager", fullgraph=True), [torch.optim.AdamW(model.parameters())])


def compiled_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, [optimizer], torch.compile(lambda: optimizer.step(), backend="aot_eager"))


def traced_whole(model):
    """PyTorch's own optimizers break the graph. With this one the hook is inside it."""

    class Plain(torch.optim.Optimizer):
        def step(self):
            model.weight.data.sub_(model.weight.grad, alpha=0.01)

    optimizer = Plain(model.parameters(), {})
    train(model, [optimizer], torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True))


def main():
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    probes = [thing for thing in gc.get_objects() if type(thing).__module__ == "nccl_probe.steps"]
    found, counted = {}, {}
    for way in map(globals().get, sys.argv[1:]):
        torch.compiler.reset()
        counters.clear()
        for probe in probes:
            probe.__init__()
        with warnings.catch_warnings(record=True) as warned:
            way(model := torch.nn.Linear(4, 4))
        found[way.__name__] = {
            "weights": model.weight.tolist(),
            "graphs": counters["stats"]["unique_graphs"],
            "breaks": sum(counters["graph_break"].values()),
            "warnings": [str(each.message) for each in warned],
        }
        counted[way.__name__] = sum(len(probe.ends) for probe in probes)
    print(json.dumps([found, counted]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
