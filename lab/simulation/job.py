"""A probed job on several nodes, and the faults that can befall it. It says what the sources would."""

import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from lab.simulation import pace
from lab.simulation.node import Node
from lab.simulation.schedule import SHAPE, Counts, Schedule
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.logs import Exit, Progress
from nccl_exporter.events.probe import Frame, Group, Pending, ProbeRecord, Stack, Timing, Work
from nccl_exporter.events.ranks import Process, Proof, RankGone, RankSeen
from nccl_exporter.events.schedulers import Pod, PodsSeen, SlurmJob, SlurmJobsSeen
from nccl_exporter.inspection.clocks import shifted_evidence

NAMESPACE = "research"
FROZEN_AFTER = 3.0  # when the probe begins to report pending operations and stacks
STACKS = {
    "waiting": Stack(frames=(Frame("/app/train.py", "train_step", 88),)),
    "stuck": Stack(frames=(Frame("/app/data.py", "next_batch", 42),), words=("acquire",)),
    "busy": Stack(frames=(Frame("/app/checkpoint.py", "save", 17),), interpreting=True),
    "computing": Stack(frames=(Frame("/app/evaluate.py", "score", 12),)),
    "unseen": Stack(frames=(Frame("/app/train.py", "train_step", 90),), blocked=True),
    "input": Stack(frames=(Frame("/usr/lib/python3.11/socket.py", "readinto", 706), Frame("/app/feed.py", "fetch", 9))),
    "polling": Stack(frames=(Frame("/app/train.py", "wait_for_index", 21),), words=("polling", "sleep")),
    "debugger": Stack(
        frames=(Frame("/usr/lib/python3.11/pdb.py", "interaction", 430), Frame("/app/train.py", "main", 5))
    ),
}
ASLEEP = ("stuck", "input", "polling", "debugger")
ODD_CALLS = ({"op": "all_to_all", "shape": None}, {"shape": "8 Float"}, {"shape": "256 Half"})
TIMINGS = (("all_gather", 2**24, 0.0004), ("reduce_scatter", 2**24, 0.0005), ("all_reduce", 2**28, 0.012))


@dataclass
class Worker:
    """One incarnation of a rank."""

    rank: int
    local_rank: int
    node: Node
    process: Process
    doing: str = "waiting"  # while the job stands still; or stopped, or another key of STACKS
    is_unwatched: bool = False
    ends: float = float("inf")
    exit_code: int = 0
    exit_is_logged: bool = False
    record: ProbeRecord | None = None
    communication: float = 0.0
    feeding: float = 0.0
    activities: dict[str, float] = field(default_factory=dict)


class Job:
    """`run` moves time; the other methods inject a fault now. With `gpus`, nodes export every GPU metric."""

    def __init__(
        self,
        layout,
        *,
        name="llama",
        per_node=8,
        start=1.0,
        seed=0,
        gpus=False,
        timed=False,
        paced=False,
        timeout=600.0,
        slurm_job=None,
        env=None,
        node_names=(),
    ):
        """It runs in pods, unless it has a `slurm_job`. If it is `paced`, its probes send profiles."""
        self.slurm_job, self._env, self._bystanders = slurm_job, env or {}, {}
        self.name, self.now, self.per_node = name, start, per_node
        self.schedule = Schedule(layout)
        self.random = random.Random(seed)
        self.step_seconds = self.random.uniform(0.5, 4)
        self.lookahead = self.random.choice((1, 4, 16, 1000))
        self.straggler = self.feeder = None
        self.nodes, self._node_names = [], dict(enumerate(node_names))
        self._all_readings, self.timed, self.timeout = gpus, timed, timeout
        self.has_recorder, self._is_paced = True, paced
        self.has_new_kernel = False
        self._pods = {}
        self._attempts = 0
        self.workers = []
        self.launch([self.add_node() for _ in range(0, layout.world_size, per_node)])

    def add_node(self):
        error = self.random.uniform(-0.02, 0.02)
        number = len(self.nodes)
        name = self._node_names.get(number, f"{self.name}-node-{number}")
        node = Node(name, gpus=self.per_node, all_readings=self._all_readings, clock_error=error)
        self.nodes.append(node)
        self._pods[node] = Pod(f"{number:08x}", NAMESPACE, f"{self.name}-{number}", self.name)
        return node

    def launch(self, nodes, layout=None):
        """Start an attempt on these nodes. An earlier attempt's ranks live on unless they were killed."""
        self.schedule = Schedule(layout) if layout else self.schedule
        self._attempts += 1
        self._earlier = self.workers
        self.workers = []
        for rank in range(self.schedule.layout.world_size):
            node = nodes[rank // self.per_node]
            started = node.instant(self.now + self.random.uniform(0.1, 0.9)).wall
            place = {"slurm_id": self.slurm_job} if self.slurm_job else {"pod_uid": self._pods[node].uid}
            key = f"{rank}@{self._attempts}"
            process = Process(key=key, started=started, proof=Proof.PROBE, pid=1000 + rank, env=self._env, **place)
            self.workers.append(Worker(rank, rank % self.per_node, node, process))
        self._steps = 0.0
        self._moving_from = self.now + 4
        self._progress = self._first_progress = self.frozen = None
        self._launched = self.now

    def run(self, seconds, tick=1):
        for _ in range(0, seconds, tick):
            self.now += tick
            if self.frozen is None and self.now > self._moving_from:
                self._steps += tick / self.step_seconds
                self._progress = self.now
                self._first_progress = self._first_progress or self.now
            self._tell_nodes(tick)

    def halt(self, *ranks, doing="stuck"):
        """Their CPUs stop somewhere in this step: `stuck`, `busy` (a checkpoint), `computing` or `stopped`."""
        self._freeze(cpu_stops={rank: self.random.randrange(len(self.schedule.ops)) for rank in ranks})
        for rank in ranks:
            self.workers[rank].doing = doing

    def hang_gpu(self, rank):
        self._freeze(gpu_stops={rank: self.random.randrange(len(self.schedule.ops))})

    def hang_network(self, rank):
        """A collective that every member's GPU has started never ends."""
        self.hang_gpu(rank)
        pending = self.frozen[rank].pending
        first = next(iter(pending))
        pending[first] = replace(pending[first], started=True)

    def _stop_in_collective(self, rank, wanted):
        choices = [i for i, op in enumerate(self.schedule.ops) if op.group and rank in op.members and wanted(op)]
        index = self.random.choice(choices)
        self._freeze(gpu_stops={rank: index})
        pending, group = self.frozen[rank].pending, self.schedule.ops[index].group
        pending[group] = replace(pending[group], started=True)
        return pending, group

    def mismatch(self, *ranks, change=None):
        """They make another call than the rest: several in the world, and one in a group of at least three."""
        change = change or self.random.choice(ODD_CALLS)
        wanted = (lambda op: op.group == "0") if ranks[1:] else (lambda op: len(op.members) > 2)
        _, group = self._stop_in_collective(ranks[0], wanted)
        for pending in (self.frozen[rank].pending for rank in ranks):
            pending[group] = replace(pending[group], frames=(Frame("/app/train.py", "log_metrics", 7),), **change)

    def swap_order(self, rank):
        """The rank calls the world's collective before one that the others call first."""
        pending, _ = self._stop_in_collective(rank, lambda op: op.group != "0")
        world = Pending(op="all_reduce", group="0", seq=1, shape=SHAPE, started=True, order=0)
        later = {
            key: replace(op, started=False, order=op.group and op.order + 1)
            for key, op in pending.items()
            if key != "0"
        }
        self.frozen[rank].pending = {"0": world, **later}
        self.frozen[rank].enqueued["0"] = 1

    def block_driver(self, rank):
        """Its watchdog stops counting some collectives before its host stops."""
        self.halt(rank, doing="waiting")
        self.workers[rank].is_unwatched = True
        position = self.frozen[rank]
        for group in self.random.choices(sorted(self.schedule.groups[rank]), k=self.random.randrange(2, 5)):
            position.completed[group] -= 1
            position.pending[group] = Pending(op="unknown", group=group, seq=position.completed[group] + 1)

    def halt_unseen(self, rank, *, others, doing="stuck"):
        """The others wait in nothing that is recorded: `unseen` in a call of torch's, or `computing` in a graph."""
        self.frozen = [Counts() for _ in self.workers]
        for worker in self.workers:
            worker.doing = doing if worker.rank == rank else others

    def starve(self, rank):
        """It awaits input, and the others wait in its broadcast."""
        self.halt_unseen(rank, others="waiting", doing="input")
        for worker in self.workers:
            if worker.rank != rank:
                self.frozen[worker.rank].enqueued["0"] = 1
                self.frozen[worker.rank].pending["0"] = Pending(op="broadcast", group="0", seq=1, started=True, order=0)

    def hold_start(self, rank):
        """Just after a launch. The others wait in the first collective, for this rank or for none."""
        self.halt_unseen(rank, others="unseen")
        for worker in self.workers:
            if worker.rank != rank:
                self.frozen[worker.rank].pending["0"] = Pending(op="unknown", group="0", seq=1)

    def kill(self, rank, *, after=0.0, exit_code=-9, logged=False):
        if self.frozen is None:
            self.halt(rank, doing="waiting")
        worker = self.workers[rank]
        worker.ends, worker.exit_code, worker.exit_is_logged = self.now + after, exit_code, logged

    def delete_pods(self):
        for node, pod in self._pods.items():
            node.state.apply(PodsSeen((replace(pod, deleting=True),)), node.instant(self.now))

    def add_bystander(self, node):
        """A job of one rank, in the same pod or allocation."""
        env = {"RANK": "0", "WORLD_SIZE": "1", "NCCL_EXPORTER_JOB": "bystander"}
        neighbour = next(worker for worker in self.workers if worker.node is node)
        self._bystanders[node] = replace(neighbour.process, key="bystander", pid=999, env=env)

    def resume(self):
        self.frozen = None
        for worker in self.workers:
            worker.doing = "waiting"

    def done_before(self, group):
        """Its collectives in the steps before the present one."""
        return int(self._steps) * self.schedule.per_step[group]

    def evidence_by_node(self):
        """Of the nodes that hold the present attempt."""
        nodes = [node for node in dict.fromkeys(worker.node for worker in self.workers) if node.snapshot]
        return [
            shifted_evidence(view.evidence, -round(node.clock_error)) for node in nodes for view in node.snapshot.jobs
        ]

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
            events[first.node].append(self.logged(first.node, progress))
        idle = {node: set() for node in self.nodes}
        for worker in self.workers:
            if worker.doing in (*ASLEEP, "busy", "stopped"):
                idle[worker.node].add(worker.local_rank)
        for node, happened in events.items():
            node.idle_gpus = idle[node]
            if node in self._bystanders:
                happened.append(RankSeen(process=self._bystanders[node], at=self.now))
            node.observe([self._schedulers_word(node), *happened] if node.state is None else happened, self.now)

    def _schedulers_word(self, node):
        if self.slurm_job:
            return SlurmJobsSeen((SlurmJob(self.slurm_job, self.slurm_job, NAMESPACE),))
        return PodsSeen((self._pods[node],))

    def _events(self, worker, tick):
        if worker.ends <= self.now:
            if worker.ends < self.now - tick:
                return []
            # Before Linux 6.15, the exporter reads the code only if it looks before the parent has reaped the process.
            code = self.random.choice((worker.exit_code, worker.exit_code if self.has_new_kernel else None))
            gone = RankGone(
                key=worker.process.key, at=worker.node.instant(worker.ends), exit_code=code, record=worker.record
            )
            logged = self.logged(worker.node, Exit(rank=worker.rank, code=worker.exit_code))
            return [gone, logged] if worker.exit_is_logged else [gone]
        if worker is not self.workers[min(worker.rank, len(self.workers) - 1)]:
            worker.record = replace(worker.record, written=self.now)
        elif worker.doing != "stopped":
            worker.record = self._record(worker, tick)
        state = "T" if worker.doing == "stopped" else "S"
        return [RankSeen(process=worker.process, at=self.now, run_state=state, record=worker.record)]

    def logged(self, node, event):
        pod = self._pods[node]
        return LogRead(f"/var/log/pods/{pod.namespace}_{pod.name}_{pod.uid}/main/0.log", (1, 1), (event,))

    def _record(self, worker, tick):
        position = self.frozen and self.frozen[worker.rank]
        waits = position and bool(position.pending)
        share = float(waits) if position else 0.25 if self.straggler in (None, worker.rank) else 0.7
        if self.feeder is not None and not position:
            share = 0.05 if worker.rank == self.feeder else 0.9
            worker.feeding += (0.9 - share) * tick
        worker.communication += share * tick
        groups, before = [], {}
        for name, size in self.schedule.groups[worker.rank].items():
            before[name] = done = self.done_before(name)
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
            joined=self._launched + 1,
            first_progress=self._first_progress,
            progress=self._progress,
            feeding_seconds=worker.feeding,
            communication_seconds=worker.communication,
            groups=tuple(groups),
            timing_batch=int(self._steps),
            timings=tuple(Timing(op, size, seconds * slowdown, "gpu_timing") for op, size, seconds in TIMINGS),
        )
        if self._is_paced:
            told, shares = pace.record_fields(
                is_slowed=self.straggler is not None, is_late=worker.rank == self.straggler
            )
            worker.activities = {name: worker.activities.get(name, 0) + part * tick for name, part in shares.items()}
            record = replace(record, pace=told, activity_seconds=worker.activities)
        if not self.has_recorder:
            record = replace(record, backend="other", limit="the nccl2 backend has no recorder", groups=())
        quiet_for = self.now - (self._progress or self._launched)
        if not position or quiet_for < FROZEN_AFTER:
            return record
        pending = tuple(
            replace(
                op,
                seq=op.group and op.seq + before[op.group],
                timeout=self.timeout,
                started=op.started if self.timed else None,
            )
            for op in position.pending.values()
        )
        # A rank that waits on NCCL spins.
        work = Work(cpu_seconds=0 if worker.doing in ASLEEP else quiet_for, io_bytes=0)
        seen = {"stack": STACKS[worker.doing], "work": work, "unwatched": worker.is_unwatched}
        return replace(record, pending=pending, timeout=self.timeout, **seen)
