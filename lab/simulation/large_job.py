"""A stalled or slow job of any size, whose stacks are as deep as a real framework's."""

from msgspec.structs import replace

from lab.simulation.inspected import whole
from lab.simulation.job import STACKS, Job
from lab.simulation.schedule import Layout
from nccl_exporter.events.probe import Frame

_TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
_LOOP = (Frame("/app/train.py", "main", 131), Frame("/app/train.py", "<module>", 140))
_MODULE_CALL = (Frame(f"{_TORCH}/nn/modules/module.py", "_call_impl", 1786), Frame(f"{_TORCH}/nn/modules/module.py", "_wrapped_call_impl", 1775))  # fmt: skip
_BACKWARD = (
    Frame(f"{_TORCH}/autograd/graph.py", "_engine_run_backward", 841),
    Frame(f"{_TORCH}/autograd/__init__.py", "backward", 354),
    Frame(f"{_TORCH}/_tensor.py", "backward", 625),
    Frame("/app/train.py", "train_step", 88),
)
_LAYERS = tuple(
    frame for line in range(40, 300, 25) for frame in (Frame("/app/model.py", "forward", line), *_MODULE_CALL)
)
_FORWARD = (Frame(f"{_TORCH}/distributed/distributed_c10d.py", "all_gather_into_tensor", 4101), *_LAYERS, Frame("/app/train.py", "train_step", 85))  # fmt: skip
_LOADING = (Frame("/app/data.py", "next_batch", 42), Frame("/app/train.py", "train_step", 83))


class _DeepJob(Job):
    def _record(self, worker, tick):
        record = super()._record(worker, tick)
        if not record.stack:
            return record
        frames = _LOADING if worker.doing == "stuck" else _FORWARD if worker.rank // 8 % 2 else _BACKWARD
        return replace(record, stack=replace(STACKS[worker.doing], frames=frames + _LOOP))


def stalled_job(ranks, culprit, seed=0):
    layout = Layout(2, 1, ranks // 2) if ranks < 64 else Layout(8, 4, ranks // 32)
    job = _DeepJob(layout, per_node=min(8, ranks // 2), seed=seed, paced=True)
    job.run(16, tick=4)
    job.halt(culprit)
    job.run(16, tick=4)
    return job


def slow_job(ranks, culprit, seed=0):
    job = Job(Layout(1, 1, ranks), per_node=min(8, ranks // 2), seed=seed, paced=True, start=700)
    job.straggler = culprit
    job.run(16, tick=4)
    return job


def widened(nodes, culprits_node, make=stalled_job):
    """The bundle of a job on that many nodes, made in a moment: two simulated nodes stand for all, by turns."""
    bundle = whole(make(32, culprit=5)).bundle
    culprits, odd, even, _ = bundle.nodes

    def moved(node, number):
        [job], name = node.jobs, f"gpu{number:04}"
        shift, place = 8 * number - job.evidence.ranks[0].rank, {"node": name, "pod": f"trainer-{number}"}
        ranks = tuple(replace(rank, rank=rank.rank + shift, **place) for rank in job.evidence.ranks)
        job = replace(job, evidence=replace(job.evidence, ranks=ranks, world_size=8 * nodes))
        return replace(node, node=name, jobs=(job,))

    chosen = (culprits if number == culprits_node else odd if number % 2 else even for number in range(nodes))
    return replace(bundle, nodes=tuple(moved(node, number) for number, node in enumerate(chosen)))
