"""A job's timeline, sampled by the probe's own code on a simulated clock.

A job is a function of a rank, a step's number and the time at which the step begins. It gives that rank's work in the
step, as pairs of a spot and its seconds. The rank then waits in a collective until the last rank has arrived.
"""

import random
from bisect import bisect_right
from collections import deque
from functools import cache
from itertools import accumulate
from types import SimpleNamespace

import msgspec

from nccl_exporter.blame import JobEvidence, RankEvidence
from nccl_exporter.live.pace_watch import read_pace
from nccl_probe.probe_parts.pace import Attempt, Pace

WALL_AHEAD = 1.8e9
_MAIN = ("/app/train.py", "main", 90)
COMPUTE = "other", (("/app/model.py", "forward", 31), _MAIN)
AUGMENT = "other", (("/app/data.py", "augment", 12), _MAIN)
LOAD = "data", (("/app/train.py", "main", 84),)
SAVE = "checkpoint", (("/app/train.py", "save_checkpoint", 40), _MAIN)
EVALUATE = "evaluation", (("/app/train.py", "evaluate", 55), _MAIN)
COMPILE = "compile", (("/app/model.py", "forward", 31), _MAIN)
ROLLOUTS = "feeding", (("/app/rl.py", "fetch", 9), _MAIN)
COLLECT = "gc", ()
ON_GPU = "call", (("/app/train.py", "main", 95),)  # Its host waits there for its own GPU, and for the others'.
NETWORK = "communication", (("/app/train.py", "main", 95),)


class _Timeline:
    """One rank's, and all that its probe would see of it."""

    def __init__(self):
        self.spots, self.ends, self.step_ends, self.spans = [], [], [], []

    def add_step(self, work, began, ended, waits_at):
        self.spots += [*(spot for spot, _ in work), waits_at]
        self.ends += [*list(accumulate((seconds for _, seconds in work), initial=began))[1:], ended]
        self.step_ends.append(ended)
        own = sum(seconds for spot, seconds in work if spot != NETWORK)
        self.spans += ended - 1e-4 + WALL_AHEAD, ended - began - own


class _Probe(Pace):
    def __init__(self, timeline, rank, *, ranks, stages, on_gpu, timed, has_optimizer):
        self._timeline, self._has_optimizer = timeline, has_optimizer
        self._place = self._steps_done = 0
        self._collected = 0.0
        self._counter = SimpleNamespace(ends=deque(maxlen=512), count=0, leaders=int(has_optimizer))
        hooks = SimpleNamespace(steps=self._counter, garbage=SimpleNamespace(seconds=lambda: self._collected))
        super().__init__(None, SimpleNamespace(timed=timed), hooks)
        width = ranks // stages
        members = {member: member // width for member in range(rank % width, ranks, width)}
        pipeline = SimpleNamespace(description="pp", members=members, mixed=True, partners=())
        self._spans_read, self._workers = [], SimpleNamespace(is_next_busy=lambda: None)
        world = SimpleNamespace(
            is_current=lambda: True,
            calls_begun=lambda: self._steps_done,
            timed_spans=lambda: self._spans_read,
            backend=SimpleNamespace(family="nccl" if on_gpu else "gloo"),
            groups=[pipeline] * (stages > 1),
            identity={"rank": rank, "world_size": ranks},
        )
        self.attempt, self.wall_ahead, self._read_at = Attempt(world), WALL_AHEAD, 0

    def _spot(self, world):
        return self._timeline.spots[self._place]

    def run(self, until, chance):
        now = 1 + chance.random()
        while now < until:
            now = self._advance(now)
            now = max(self.look(now), now + 0.001) + chance.uniform(0, 0.001)

    def _advance(self, now):
        """A collection holds the GIL, so a look waits for its end."""
        line = self._timeline
        while line.ends[self._place] <= now or line.spots[self._place] == COLLECT:
            if line.spots[self._place] == COLLECT:
                self._collected += line.ends[self._place] - (line.ends[self._place - 1] if self._place else 0)
            now = max(now, line.ends[self._place])
            self._place += 1
        done = bisect_right(line.step_ends, now)
        if self._has_optimizer:
            self._counter.ends.extend((step + 1, line.step_ends[step]) for step in range(self._steps_done, done))
            self._counter.count = done
        self._steps_done = done
        if self._settings.timed and now - self._read_at > 40:
            self._spans_read, self._read_at = line.spans[2 * max(done - 200, 0) : 2 * done], now
        return now


def probes(
    job, seconds, *, ranks=4, stages=1, idle=0.1, on_gpu=False, timed=False, has_optimizer=True, jitter=0.02, seed=0
):
    """Each rank's, after that long. A pipeline is `idle` for that long, against its heaviest rank's work."""
    chance, timelines, now, step = random.Random(seed), [_Timeline() for _ in range(ranks)], 0.0, 0
    while step < 2 or timelines[0].step_ends[-2] < seconds:
        work = [
            [(spot, length * chance.gauss(1, jitter)) for spot, length in job(rank, step, now) if length]
            for rank in range(ranks)
        ]
        ended = now + max(sum(length for _, length in each) for each in work) * (1 + idle * (stages > 1)) + 0.002
        for timeline, own in zip(timelines, work, strict=True):
            timeline.add_step(own, now, ended, ON_GPU if on_gpu else NETWORK)
        now, step = ended, step + 1
    options = {"ranks": ranks, "stages": stages, "on_gpu": on_gpu, "timed": timed, "has_optimizer": has_optimizer}
    found = [_Probe(timeline, rank, **options) for rank, timeline in enumerate(timelines)]
    for probe in found:
        probe.run(seconds, chance)
    return found


def evidence(job, seconds, *, per_node=2, **options):
    ranks = tuple(
        RankEvidence(
            rank=rank,
            node=f"node-{rank // per_node}",
            pace=read_pace(msgspec.Raw(probe.encoded), WALL_AHEAD),
            activity_seconds=probe.totals(),
        )
        for rank, probe in enumerate(probes(job, seconds, **options))
    )
    return JobEvidence(ranks=ranks, world_size=len(ranks))


def slowed(spot, by, late, *, step=0.4, onset=100, usual=COMPUTE):
    """From `onset`, those ranks spend that share of a step more at `spot`. `late` may be a function of the step."""

    def job(rank, number, now):
        is_late = now >= onset and rank in (late(number) if callable(late) else late)
        return [(LOAD, 0.01 * step), (spot, by * step * is_late), (usual, 0.99 * step)]

    return job


def in_turn(ranks=4):
    return lambda step: [random.Random(step).randrange(ranks)]


@cache
def record_fields(*, is_slowed, is_late):
    """What a rank's probe says of its pace, in a job that rank 0's DataLoader may have slowed."""
    probe = _probes_of_a_loader(is_slowed)[not is_late]
    return msgspec.Raw(probe.encoded), {name: seconds / 700 for name, seconds in probe.totals().items()}


@cache
def _probes_of_a_loader(is_slowed):
    lines = [("other", tuple((f"/app/layer_{depth}.py", "forward", line) for depth in range(8))) for line in range(30)]

    def job(rank, number, now):
        waits = 0.2 if is_slowed and rank == 0 and now > 550 else 0.01
        return [(LOAD, waits), *((line, 0.4 / len(lines)) for line in lines)]

    return probes(job, 700, ranks=2)
