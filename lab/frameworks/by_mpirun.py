import os

import torch
import torch.distributed as dist
import workload

dist.init_process_group(
    "gloo", rank=int(os.environ["OMPI_COMM_WORLD_RANK"]), world_size=int(os.environ["OMPI_COMM_WORLD_SIZE"])
)
model = torch.nn.parallel.DistributedDataParallel(workload.Model())
saved = workload.control(f"model.{dist.get_rank()}.pt")
workload.plain_loop(model, workload.with_sgd(model), lambda step: torch.save(model.state_dict(), saved))
dist.destroy_process_group()
