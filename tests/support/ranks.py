"""Drives the pure state and verdict with made-up ranks and an injected clock."""

from msgspec.structs import replace

from lab.daemon import Metrics
from lab.simulation.node import scrape_of
from nccl_exporter.events.base import CollectorHealth, Instant
from nccl_exporter.events.probe import Frame, Group, Pending, ProbeRecord, Stack, Work
from nccl_exporter.events.ranks import Process, Proof, RankGone, RankSeen
from nccl_exporter.live.assessor import Assessor
from nccl_exporter.live.threshold import StallPolicy
from nccl_exporter.state.node import NodeState

EPOCH = 1_800_000_000.0
C10D = "/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
USER = Frame("/work/train.py", "main", 17)
ASLEEP = Stack(frames=(USER,), words=("sleep",))
IN_COLLECTIVE = Stack(frames=(Frame(C10D, "all_reduce", 3252), USER), blocked=True)
IN_SOME_CALL = Stack(frames=(USER,))


class Node:
    """One daemon's state. `tick` is one second: every rank reports, and the node is judged."""

    def __init__(self, name="node-a", policy=StallPolicy(), **options):  # noqa: B008 - immutable
        self.mono = 1000.0
        self.wall_offset = EPOCH
        self.ranks = []
        self.incidents = []
        self._build = lambda: NodeState(name, self.now, **options)
        self._policy = policy
        self.logs_up = True
        self.restart()

    def restart(self):
        self.state = self._build()
        self.assessor = Assessor(self.state, self._policy)

    @property
    def now(self):
        return Instant(self.mono, self.mono + self.wall_offset)

    def apply(self, *events):
        for event in events:
            self.state.apply(event, self.now)

    def launch(self, count=4, world=None, first=0, **options):
        ranks = [FakeRank(self, first + index, world or count, **options) for index in range(count)]
        self.ranks += ranks
        return ranks

    def tick(self, seconds=1):
        for _ in range(seconds):
            self.mono += 1
            self.apply(CollectorHealth("logs", self.logs_up), *(rank.report() for rank in self.ranks))
            self.state.expire(self.now)
            self.snapshot, incidents, self.errors = self.assessor.assess(self.now)
            self.incidents += incidents

    @property
    def job(self):
        (job,) = self.snapshot.jobs
        return job

    def states(self):
        return [rank.state.value for rank in self.job.ranks]

    def suspects(self):
        return self.job.verdict.suspects if self.job.is_stalled else ()

    def scrape(self, groups=True):
        return Metrics(scrape_of(self.snapshot, groups=groups))


class FakeRank:
    """Reports what a probe would. It makes one collective a second in group 0 until it is told to pause."""

    def __init__(self, node, number, world, job="llama", backend="gloo", probe=True, env=None, **process):
        self.node, self.number, self.world, self.backend, self.probe = node, number, world, backend, probe
        env = {"RANK": str(number), "WORLD_SIZE": str(world), "NCCL_EXPORTER_JOB": job, **(env or {})}
        self.process = Process(
            **{
                "key": f"{job}/{number}@{node.mono}/{len(node.ranks)}",
                "started": node.now.wall,
                "proof": Proof.PROBE if probe else Proof.BACKEND_THREADS,
                "pid": 100 + number,
                "env": env,
                "backend": backend,
                **process,
            }
        )
        self.groups = {"0": (0, 0)}  # enqueued and completed
        self.progress, self.pauses, self.cpu = None, (), 0.0
        self.run_state, self.activity = "S", None
        self.silent = False  # its probe cannot run
        self.record = None
        self.joined, self.has_rejoined, self.first_progress = node.mono, False, None
        self.resume()

    def join(self, number, world):
        """It makes a new default group."""
        self.number, self.world, self.joined, self.has_rejoined = number, world, self.node.mono, True
        self.progress = self.first_progress = None

    def resume(self):
        self.running, self.stack, self.pending, self.working = True, None, (), False

    def pause(self, stack=ASLEEP, working=False):
        self.running, self.stack, self.working = False, stack, working

    def wait(self, group="0", op="all_reduce", timeout=600, shape=None, stack=IN_COLLECTIVE):
        done = self.groups.get(group, (0, 0))[1]
        self.groups[group] = (done + 1, done)
        self.pause(stack)
        self.pending = (Pending(op=op, group=group, seq=done + 1, timeout=timeout, shape=shape),)

    def receive(self, peer):
        self.pause(IN_COLLECTIVE)
        self.pending = (Pending(op="recv", peer=peer),)

    def stop(self):
        self.run_state, self.silent = "T", True

    def exit(self, delay=0.0, code=None):
        self.node.ranks.remove(self)
        at = Instant(*(t + delay for t in self.node.now))
        self.node.apply(RankGone(key=self.process.key, at=at, record=self.record, exit_code=code))

    def report(self):
        now = self.node.mono
        self.cpu += self.working
        if self.running and not self.silent:
            if self.progress and now - self.progress > 3:
                self.pauses += (now - self.progress,)
            self.progress, self.first_progress = now, self.first_progress or now
            self.groups = {name: (done + 1, done + 1) for name, (_, done) in self.groups.items()}
        work = Work(cpu_seconds=self.cpu, io_bytes=0)
        if self.probe and not self.silent:
            self.record = ProbeRecord(
                pid=1,
                start_ticks=1,
                written=now,
                rank=self.number,
                world_size=self.world,
                env=dict(self.process.env),
                backend=self.backend,
                joined=self.joined,
                has_rejoined=self.has_rejoined,
                first_progress=self.first_progress,
                progress=self.progress,
                pauses=self.pauses,
                groups=tuple(
                    Group(name=name, torch_name=name, size=self.world, enqueued=enqueued, completed=completed)
                    for name, (enqueued, completed) in self.groups.items()
                ),
            )
            if self.progress and now - self.progress >= 3:
                self.record = replace(self.record, pending=self.pending, stack=self.stack, work=work)
        activity = self.activity and replace(self.activity, work=work)
        return RankSeen(process=self.process, at=now, run_state=self.run_state, record=self.record, activity=activity)
