"""The ways in which the drills' job is parallel. Each returns a function that takes a batch and a step's number."""

import ctypes
import queue
import select
import threading
import time

import torch
import torch.distributed as dist


class Layouts:
    def __init__(self, args, device, faults, timeout):
        self.args, self.device, self.faults, self.timeout = args, device, faults, timeout
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.data = torch.ones(1 << 16, device=device)
        layers = torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16)
        self.model = torch.nn.Sequential(*layers).to(device)

    def compute(self, share=1.0):
        """Kernels of 4 ms on the stand-in. A real GPU counts cycles, so there they are shorter."""
        seconds = self.args.compute * share
        if self.device.type == "cpu":
            time.sleep(seconds)
        for _ in range(round(seconds / 0.004) if self.device.type == "cuda" else 0):
            torch.cuda._sleep(4_000_000)
            if self.args.launch:
                select.select([], [], [], self.args.launch)  # The probe cannot tell this from a call into torch.

    def _training(self, model, after_forward=lambda output: None, after_backward=lambda batch: None):
        def step(batch, _):
            self.compute()
            output = model(batch)
            after_forward(output.detach())
            self.faults.strike("backward")
            loss = output.square().mean()
            loss.backward()
            after_backward(batch)
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
                    parameter.grad = None
            return loss

        return step

    def ddp(self):
        return self._training(torch.nn.parallel.DistributedDataParallel(self.model))

    def fsdp(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.world,))
        for module in (self.model[0], self.model[2], self.model):
            fully_shard(module, mesh=mesh)
        return self._training(self.model)

    def _two_dimensions(self, tensor_group, data_group):
        return self._training(
            self.model,
            lambda output: dist.all_reduce(output.clone(), group=tensor_group),
            lambda _: dist.all_reduce(self.model[0].weight.grad, group=data_group),
        )

    def tp_dp(self):
        pairs = [[rank, rank + 1] for rank in range(0, self.world, 2)]
        halves = [list(range(first, self.world, 2)) for first in range(2)]
        return self._two_dimensions(
            *(dist.new_subgroups_by_enumeration(ranks, self.timeout)[0] for ranks in (pairs, halves))
        )

    def mesh(self):
        from torch.distributed.device_mesh import init_device_mesh

        dist.distributed_c10d.default_pg_nccl_timeout = self.timeout  # Its groups do not inherit the world's.
        grid = init_device_mesh(self.device.type, (self.world // 2, 2), mesh_dim_names=("dp", "tp"))
        return self._two_dimensions(grid.get_group("tp"), grid.get_group("dp"))

    def _stages(self, send, receive):
        """A batch goes down the stages and back up."""
        rank, is_first, is_last = self.rank, self.rank == 0, self.rank == self.world - 1

        def step(batch, _):
            if not is_first:
                receive(batch, rank - 1)
            self.compute(0.1)
            output = self.model(batch)
            self.faults.strike("backward")
            if not is_last:
                send(output.detach(), rank + 1)
                receive(torch.empty_like(output), rank + 1)
            loss = output.square().mean()
            loss.backward()
            if not is_first:
                send(batch, rank - 1)
            return loss

        return step

    def pipeline(self):
        return self._stages(dist.send, dist.recv)

    def batched_pipeline(self):
        dist.all_reduce(self.data)  # A group's first call must come from every member.
        return self._stages(
            lambda tensor, peer: _batch((dist.isend, tensor, peer)),
            lambda tensor, peer: _batch((dist.irecv, tensor, peer)),
        )

    def ring(self):
        """Each batch has two peers, as in ring attention."""
        dist.all_reduce(self.data)
        following, previous = (self.rank + 1) % self.world, (self.rank - 1) % self.world

        def step(batch, _):
            self.compute()
            _batch((dist.isend, batch, following), (dist.irecv, torch.empty_like(batch), previous))
            return batch.sum()

        return step

    def plain(self, before_reducing=lambda: None):
        """Kernels, then one collective, which a fault can leave out or replace."""

        def step(_, number):
            self.compute()
            if self.args.sync == "early":
                self.data[0].item()
            if number >= self.args.change_at:
                before_reducing()
            odd = self.faults.due("call")
            if not odd:
                dist.all_reduce(self.data, op=dist.ReduceOp.MAX)
            elif odd["kind"] == "swap":
                dist.broadcast(self.data, 0)
            return self.data[0]

        return step

    def served(self):
        """Rank 0 takes each request from a queue, and hands it on."""
        requests = queue.Queue(maxsize=1)

        def clients():
            while True:
                time.sleep(0.5)
                requests.put(None)

        threading.Thread(target=clients, daemon=True).start()

        def step(*_):
            if self.rank == 0:
                requests.get()
            dist.broadcast(self.data, 0)
            self.compute()
            return self.data[0]

        return step

    def three_dimensions(self):
        """Eight ranks, numbered as in Megatron: 4 * stage + 2 * replica + shard."""
        tensor, data, pipeline = (
            dist.new_subgroups_by_enumeration(
                [[rank, rank + apart] for rank in range(8) if not rank & apart], self.timeout, group_desc=name
            )[0]
            for name, apart in (("tensor", 1), ("data", 2), ("pipeline", 4))
        )
        is_first, peer = self.rank < 4, self.rank ^ 4

        def step(*_):
            if not is_first:
                dist.recv(self.data, peer, group=pipeline)
            if not self.faults.due("call"):
                dist.all_reduce(self.data, op=dist.ReduceOp.MAX, group=tensor)
            if is_first:
                dist.send(self.data, peer, group=pipeline)
                dist.recv(self.data, peer, group=pipeline)
            dist.all_reduce(self.data, op=dist.ReduceOp.MAX, group=tensor)
            if not is_first:
                dist.send(self.data, peer, group=pipeline)
            dist.all_reduce(self.data, op=dist.ReduceOp.MAX, group=data)
            return self.data[0]

        return step

    def megatron(self):
        """The same, on megatron-core's own groups and calls."""
        vars(torch.jit).setdefault("script", torch.compile)  # It reads this name, which PyTorch 2.16 lacks.
        from megatron.core import ModelParallelConfig, parallel_state
        from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
        from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as reduce

        sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
        parallel_state.initialize_model_parallel(**sizes, distributed_timeout_minutes=round(self.args.timeout / 60))
        config = ModelParallelConfig(**sizes, pipeline_dtype=torch.float32)
        stages = P2PCommunicator(parallel_state.get_pipeline_model_parallel_group(), config)
        is_first, shape = parallel_state.is_pipeline_first_stage(), (4, 2, 8)

        def step(*_):
            hidden = self.data.new_zeros(shape) if is_first else stages.recv_forward(shape, False).detach()
            if not self.faults.due("call"):
                hidden = reduce(hidden)
            if is_first:
                stages.send_forward(hidden, False)
                hidden = stages.recv_backward(shape, False).detach()
            stages.send_backward(reduce(hidden), is_first)
            dist.all_reduce(self.data, op=dist.ReduceOp.MAX, group=parallel_state.get_data_parallel_group())
            return self.data[0]

        return step

    def experts(self):
        """An all-to-all in which every rank sends and receives other amounts."""
        sent, received = [self.rank + 1] * self.world, [rank + 1 for rank in range(self.world)]

        def step(*_):
            self.compute()
            tokens = self.data.new_empty(sum(received))
            dist.all_to_all_single(tokens, self.data[: sum(sent)], received, sent)
            return self.data[0]

        return step

    def direct(self):
        """It calls NCCL past PyTorch, as pynccl does, and waits for the result. No recorder sees that."""
        dist.all_reduce(self.data)
        communicator = ctypes.c_void_p(dist.group.WORLD._get_backend(self.device)._comm_ptr())
        preloaded, buffer = ctypes.CDLL(None), ctypes.c_void_p(self.data.data_ptr())
        nccl = preloaded if hasattr(preloaded, "ncclAllReduce") else ctypes.CDLL("libnccl.so.2")
        float32, maximum = 7, 2

        def step(*_):
            stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            count = ctypes.c_size_t(self.data.numel())
            assert nccl.ncclAllReduce(buffer, buffer, count, float32, maximum, communicator, stream) == 0
            torch.cuda.synchronize()
            return self.data[0]

        return step

    def late_group(self):
        """From `--change-at` on it also reduces in a group that nothing has used."""
        group = dist.new_group(list(range(self.world)), timeout=self.timeout)
        return self.plain(lambda: dist.all_reduce(self.data, group=group))

    def late_pairs(self):
        """The same in pairs of ranks, and by functional collectives, as DTensor does."""
        from torch.distributed import _functional_collectives as functional

        pair, _ = dist.new_subgroups(2, timeout=self.timeout)
        functional.wait_tensor(functional.all_reduce(self.data, "sum", dist.group.WORLD))  # It imports a lot.
        return self.plain(lambda: functional.wait_tensor(functional.all_reduce(self.data, "sum", pair)))


def _batch(*operations):
    for work in dist.batch_isend_irecv([dist.P2POp(*operation) for operation in operations]):
        work.wait()
