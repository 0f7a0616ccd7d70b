"""A probed job on several nodes, and the faults that can befall it. It says what the sources would."""

import random
from dataclasses import dataclass

from msgspec.structs import replace

from lab.simulation.node import Node
from lab.simulation.schedule import Schedule
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.logs import Exit, Progress
from nccl_exporter.events.probe import Frame, Group, ProbeRecord, Stack, Timing, Work
from nccl_exporter.events.ranks import Process, Proof, RankGone, RankSeen
from nccl_exporter.events.schedulers import Pod, PodsSeen
from nccl_exporter.live.evidence import evidence_of

NAMESPACE = "research"
FROZEN_AFTER = 3.0  # when the probe begins to report pending operations and stacks
STACKS = {
    "waiting": Stack(frames=(Frame("/app/train.py", "train_step", 88),)),
    "stuck": Stack(frames=(Frame("/app/data.py", "next_batch", 42),), words=("acquire",)),
    "busy": Stack(frames=(Frame("/app/checkpoint.py", "save", 17),), interpreting=True),
}
TIMINGS = (("all_gather", 2**24, 0.0004), ("reduce_scatter", 2**24, 0.0005), ("all_reduce", 2**28, 0.012))


@dataclass
class Worker:
    """One incarnation of a rank."""

    rank: int
    local_rank: int
    node: Node
    process: Process
    doing: str = "waiting"  # while the job stands still; or stuck, busy or stopped
    ends: float = float("inf")
    exit_code: int = 0
    exit_is_logged: bool = False
    record: ProbeRecord | None = None
    communication: float = 0.0


class Job:
    """`run` moves time; the other methods inject a fault now. With `gpus`, nodes export GPU metrics too."""

    def __init__(self, layout, *, name="llama", per_node=8, start=1.0, seed=0, gpus=False):
        self.name, self.now, self.per_node = name, start, per_node
        self.schedule = Schedule(layout)
        self.random = random.Random(seed)
        self.step_seconds = self.random.uniform(0.5, 4)
        self.lookahead = self.random.choice((1, 4, 16, 1000))
        self.straggler = None
        self.nodes = []
        self._gpus = per_node if gpus else 0
        self._pods = {}
        self._attempts = 0
        self.workers = []
        self.launch([self.add_node() for _ in range(0, layout.world_size, per_node)])

    def add_node(self):
        error = self.random.uniform(-0.02, 0.02)
        number = len(self.nodes)
        node = Node(f"{self.name}-node-{number}", gpus=self._gpus, clock_error=error)
        self.nodes.append(node)
        self._pods[node] = Pod(f"{number:08x}", NAMESPACE, f"{self.name}-{number}", self.name)
        return node

    def launch(self, nodes):
        """Start an attempt on these nodes. An earlier attempt's ranks live on unless they were killed."""
        self._attempts += 1
        self._earlier = self.workers
        self.workers = []
        for rank in range(self.schedule.layout.world_size):
            node = nodes[rank // self.per_node]
            started = node.instant(self.now + self.random.uniform(0.1, 0.9)).wall
            key, uid = f"{rank}@{self._attempts}", self._pods[node].uid
            process = Process(key=key, started=started, proof=Proof.PROBE, pid=1000 + rank, pod_uid=uid)
            self.workers.append(Worker(rank, rank % self.per_node, node, process))
        self._steps = 0.0
        self._moving_from = self.now + 4
        self._progress = self.frozen = None

    def run(self, seconds, tick=1):
        for _ in range(0, seconds, tick):
            self.now += tick
            if self.frozen is None and self.now > self._moving_from:
                self._steps += tick / self.step_seconds
                self._progress = self.now
            self._tell_nodes(tick)

    def halt(self, *ranks, doing="stuck"):
        """Their CPUs stop somewhere in this step: `stuck`, `busy` (a checkpoint) or `stopped` (SIGSTOP)."""
        self._freeze(cpu_stops={rank: self.random.randrange(len(self.schedule.ops)) for rank in ranks})
        for rank in ranks:
            self.workers[rank].doing = doing

    def hang_gpu(self, rank):
        self._freeze(gpu_stops={rank: self.random.randrange(len(self.schedule.ops))})

    def mismatch(self, rank):
        """The rank calls another collective than the rest of one of its groups."""
        index = self.random.choice([i for i, op in enumerate(self.schedule.ops) if op.group and rank in op.members])
        self._freeze(gpu_stops={rank: index})
        pending, group = self.frozen[rank].pending, self.schedule.ops[index].group
        pending[group] = replace(pending[group], op="all_to_all")

    def kill(self, rank, *, after=0.0, exit_code=-9, logged=False):
        if self.frozen is None:
            self.halt(rank, doing="waiting")
        worker = self.workers[rank]
        worker.ends, worker.exit_code, worker.exit_is_logged = self.now + after, exit_code, logged

    def resume(self):
        self.frozen = None
        for worker in self.workers:
            worker.doing = "waiting"

    def evidence_by_node(self):
        """Of the nodes that hold the present attempt."""
        nodes = [node for node in dict.fromkeys(worker.node for worker in self.workers) if node.snapshot]
        return [evidence_of(view.ranks, node.name, view.world_size) for node in nodes for view in node.snapshot.jobs]

    def _freeze(self, cpu_stops=None, gpu_stops=None):
        self.frozen = self.schedule.freeze(cpu_stops or {}, gpu_stops or {}, self.lookahead)

    def _tell_nodes(self, tick):
        events = {node: [] for node in self.nodes}
        for worker in (*self._earlier, *self.workers):
            events[worker.node] += self._events(worker, tick)
        first = self.workers[0]
        if self._progress == self.now and self._steps >= 1:
            step = int(self._steps)
            progress = Progress(step=step, step_seconds=self.step_seconds, loss=2 + 8 / step**0.3)
            events[first.node].append(self._log(first.node, progress))
        for node, happened in events.items():
            node.observe([PodsSeen((self._pods[node],)), *happened] if node.state is None else happened, self.now)

    def _events(self, worker, tick):
        if worker.ends <= self.now:
            if worker.ends < self.now - tick:
                return []
            # The exporter reads the code only if it looks before the parent has reaped the process.
            code = self.random.choice((worker.exit_code, None))
            gone = RankGone(
                key=worker.process.key, at=worker.node.instant(worker.ends), exit_code=code, record=worker.record
            )
            logged = self._log(worker.node, Exit(rank=worker.rank, code=worker.exit_code))
            return [gone, logged] if worker.exit_is_logged else [gone]
        if worker is not self.workers[worker.rank]:
            worker.record = replace(worker.record, written=self.now)
        elif worker.doing != "stopped":
            worker.record = self._record(worker, tick)
        state = "T" if worker.doing == "stopped" else "S"
        return [RankSeen(process=worker.process, at=self.now, run_state=state, record=worker.record)]

    def _log(self, node, event):
        pod = self._pods[node]
        return LogRead(f"/var/log/pods/{pod.namespace}_{pod.name}_{pod.uid}/main/0.log", (1, 1), (event,))

    def _record(self, worker, tick):
        position = self.frozen and self.frozen[worker.rank]
        waits = position and bool(position.pending)
        share = float(waits) if position else 0.25 if self.straggler in (None, worker.rank) else 0.7
        worker.communication += share * tick
        groups, before = [], {}
        for name, size in self.schedule.groups[worker.rank].items():
            before[name] = done = int(self._steps) * self.schedule.per_step[name]
            enqueued, completed = (position.enqueued[name], position.completed[name]) if position else (1, 0)
            groups.append(
                Group(name=name, torch_name=name, size=size, enqueued=done + enqueued, completed=done + completed)
            )
        slowdown = 1 if self.straggler is None else 3
        record = ProbeRecord(
            pid=worker.process.pid,
            start_ticks=self._attempts,
            written=self.now,
            rank=worker.rank,
            world_size=len(self.workers),
            env={"LOCAL_RANK": str(worker.local_rank)},
            rendezvous="master:29500",
            backend="nccl",
            gpu_uuid=worker.node.gpu_uuid(worker.local_rank),
            progress=self._progress,
            communication_seconds=worker.communication,
            groups=tuple(groups),
            timing_batch=int(self._steps),
            timings=tuple(Timing(op, size, seconds * slowdown, "gpu_timing") for op, size, seconds in TIMINGS),
        )
        if not position or self.now - self._progress < FROZEN_AFTER:
            return record
        pending = tuple(
            replace(op, seq=op.seq + before[op.group]) if op.group else op for op in position.pending.values()
        )
        # A rank that waits on NCCL spins.
        cpu_seconds = 0 if worker.doing == "stuck" else self.now - self._progress
        return replace(
            record, pending=pending, stack=STACKS[worker.doing], work=Work(cpu_seconds=cpu_seconds, io_bytes=0)
        )
