"""The order of a training step's operations, and where every rank ends up when some of them stop."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count, product
from typing import NamedTuple

from nccl_exporter.events.probe import Frame, Pending

SHAPE = "256 Float"
MICROBATCHES = 2


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def world_size(self):
        return self.tp * self.pp * self.dp

    def rank(self, tp, pp, dp):
        return (pp * self.dp + dp) * self.tp + tp


class Op(NamedTuple):
    name: str
    members: tuple[int, ...]  # for a send, the sender and then the receiver
    group: str | None = None


@dataclass
class Counts:
    """A rank's counters, from the start of the step in which the job stopped."""

    enqueued: Counter = field(default_factory=Counter)
    completed: Counter = field(default_factory=Counter)
    pending: dict = field(default_factory=dict)  # the oldest operation, by group or peer


class Schedule:
    """One order for the whole job, so it cannot deadlock by itself. A rank runs the operations that name it."""

    def __init__(self, layout):
        self.layout = layout
        self.ops = [op for op in _step(layout) if len(op.members) > 1]
        self.per_step = Counter(op.group for op in self.ops if op.group)
        self.groups = defaultdict(dict)  # for each rank, its groups' sizes
        self.members = {op.group: op.members for op in self.ops if op.group}
        for op in filter(lambda op: op.group, self.ops):
            for rank in op.members:
                self.groups[rank][op.group] = len(op.members)

    def freeze(self, cpu_stops, gpu_stops, lookahead):
        """Run until nothing moves. A stop maps a rank to the index of the first operation that it fails.

        A stopped CPU enqueues no more; a stopped GPU completes no more. Every GPU runs its operations in
        order, and its CPU gets `lookahead` operations ahead of it, but not past the end of the step.
        """
        positions = [Counts() for _ in range(self.layout.world_size)]
        blocked_in, room = {}, {}
        for step in count():
            for index, op in enumerate(self.ops, step * len(self.ops)):
                absent = {rank for rank in op.members if cpu_stops.get(rank, index + 1) <= index}
                stuck = absent or any(r in blocked_in or gpu_stops.get(r, index + 1) <= index for r in op.members)
                for rank in op.members:
                    position = positions[rank]
                    if not stuck:
                        position.enqueued[op.group] += 1
                        position.completed[op.group] += 1
                    elif blocked_in.setdefault(rank, step) == step and rank not in absent:
                        room[rank] = room.get(rank, lookahead) - 1
                        if room[rank] >= 0:
                            _enqueue(position, op, rank, index, gpu_stops.get(rank, index + 1) > index)
            if len(blocked_in) == len(positions):
                break
        return positions


def _enqueue(position, op, rank, order, gpu_runs):
    position.enqueued[op.group] += 1
    started = gpu_runs and not position.pending
    if op.group:
        seq, frames = position.enqueued[op.group], (Frame("/app/model.py", op.name, 31),)
        pending = Pending(op=op.name, group=op.group, seq=seq, shape=SHAPE, started=started, order=order, frames=frames)
    else:
        sender, receiver = op.members
        name, peer = ("send", receiver) if rank == sender else ("recv", sender)
        pending = Pending(op=name, peer=peer, started=started)
    position.pending.setdefault(op.group or pending.peer, pending)


def _step(layout):
    tps, pps, dps = map(range, layout)
    for stages in [pps] * MICROBATCHES + [pps[::-1]] * MICROBATCHES:
        for dp, (position, pp) in product(dps, enumerate(stages)):
            if position:
                for tp in tps:
                    yield Op("send", (layout.rank(tp, stages[position - 1], dp), layout.rank(tp, pp, dp)))
            members = tuple(layout.rank(tp, pp, dp) for tp in tps)
            yield Op("all_gather", members, f"tp-{pp}-{dp}")
            yield Op("reduce_scatter", members, f"tp-{pp}-{dp}")
    for tp, pp in product(tps, pps):
        yield Op("all_reduce", tuple(layout.rank(tp, pp, dp) for dp in dps), f"dp-{tp}-{pp}")
    for tp, dp in product(tps, dps):
        yield Op("broadcast", tuple(layout.rank(tp, pp, dp) for pp in pps), f"pp-{tp}-{dp}")
    yield Op("all_reduce", tuple(range(layout.world_size)), "0")
