"""Seeded lives of jobs that go through every phase. The real probe's account, daemon and rules say where they went."""

import random
from collections import Counter, defaultdict

from msgspec import convert
from msgspec.structs import replace

from lab.prometheus import DEPLOY
from lab.simulation.incidents import SCRAPE_INTERVAL, scrape_of
from lab.simulation.job import Job
from lab.simulation.replay import RULES, ask, input_series
from lab.simulation.schedule import Layout
from nccl_exporter.events.logs import Progress
from nccl_exporter.events.probe import Account
from nccl_exporter.goodput.phases import GPU_SECONDS, HAPPENINGS
from nccl_probe.probe_parts import account
from rules.sharding import GOODPUT_METRICS

TICK, TURN = 3, 30
GOODPUT_RULES = DEPLOY / "prometheus/goodput.rules.yml"
_METRICS = GOODPUT_METRICS | {
    "nccl_world_size",
    "nccl_job_ranks",
    "nccl_exporter_build_info",
    "nccl_job_start_timestamp_seconds",
    "nccl_exporter_time_seconds",
}
_DOING = {"checkpoint": "busy", "data": "busy", "evaluation": "computing", "other": "busy"}


class AccountedJob(Job):
    """Its probes keep an account. Its log has every `log_every`th step, or with 0 none."""

    def __init__(self, *layout, log_every=1, is_starved=False, **options):
        self.activities, self.log_every, self._is_starved = {}, log_every, is_starved
        self.lines_down = 0  # from where simulated ranks usually stand still
        self.lagging = None  # the rank whose probe has yet to notice that it has moved on
        super().__init__(*layout, **options)

    def launch(self, nodes, layout=None, *, step=0, starts_in=4):
        super().launch(nodes, layout)
        self._steps, self._resumed, self._moving_from = float(step), step, self.now + starts_in
        self.accounts = [account.Account() for _ in self.workers]

    @property
    def step(self):
        return self._steps

    def waits_for_data(self, at):
        return self._is_starved and self.frozen is None and at % 20 == 0

    def finish(self):
        for worker in self.workers:
            worker.record = replace(worker.record, account=replace(worker.record.account, has_finished=True))
            self.kill(worker.rank, after=0.1, exit_code=0)

    def logged(self, node, event):
        if isinstance(event, Progress):
            step = self.log_every and event.step // self.log_every * self.log_every
            event = replace(event, step=step if step > self._resumed else None)
        return super().logged(node, event)

    def _record(self, worker, tick):
        record, kept = super()._record(worker, tick), self.accounts[worker.rank]
        kept.moves += self._progress == self.now
        kept.is_blocked = bool(record.pending)
        activity = self.activities.get(worker.rank, "communication") if self.frozen else "other"
        for at in range(1 - tick, 1):
            doing = "data" if self.waits_for_data(self.now + at) else activity
            steps = self._steps + (at / self.step_seconds if self._progress == self.now else 0)
            kept.note(doing, int(steps + 1e-6), True, self.now + at, worker.node.clock_error)
        if worker.rank == self.lagging:
            record = replace(worker.record, written=self.now)
        if record.stack:
            frames = tuple(replace(frame, line=frame.line + self.lines_down) for frame in record.stack.frames)
            record = replace(record, stack=replace(record.stack, frames=frames))
        return replace(record, account=convert(kept.describe(), Account))


class Life:
    """Each method is a stretch of the job's life. `truth` has the seconds of each phase, for one rank."""

    def __init__(self, name, seed=0, *, per_node=2, luck=0, **options):
        """`luck` is the chance that a scrape fails. One time in five, the exporter then restarts."""
        self.chance, self._luck = random.Random(seed), luck
        self.job = job = AccountedJob(Layout(1, 1, 4), name=name, per_node=per_node, start=0, seed=seed, **options)
        self.truth, self.happenings, self.scrapes = Counter(), Counter(), {}
        self.nodes, self.unscraped = list(job.nodes), set()
        job.workers = []  # until `start`
        self._saved_step = self._highest_step = 0

    def spend(self, phase, seconds):
        for _ in range(int(seconds) // TICK):
            is_redone = phase == "training" and self.job.log_every and self.job.step < self._highest_step
            self.job.run(TICK, tick=TICK)
            waited = sum(self.job.waits_for_data(self.job.now - ago) for ago in range(TICK)) * (phase == "training")
            self.truth["redone" if is_redone else phase] += TICK - waited
            self.truth["waiting"] += waited
            if phase == "training":
                self._highest_step = max(self._highest_step, self.job.step)
            for number, node in enumerate(self.job.nodes):
                if (self.job.now + number * TICK) % SCRAPE_INTERVAL == 0:
                    self._scrape(node)
        self.truth.pop(None, None)

    def _scrape(self, node):
        luck = self.chance.random()
        values = {} if luck < self._luck or node in self.unscraped else scrape_of(node, _METRICS)
        self.scrapes.setdefault(node.name, {})[self.job.now // TICK] = values
        if luck < self._luck / 5:
            node.restart_exporter()

    def start(self, seconds=60):
        self.job.launch(self.nodes, step=self._saved_step, starts_in=seconds // TICK * TICK)
        self.spend("starting", seconds)
        # Start-up lasts until the first step has been taken.
        self.truth["starting"] += self.job.step_seconds
        self.truth["redone" if self.job.log_every and self._highest_step > self._saved_step else "training"] -= (
            self.job.step_seconds
        )

    def train(self, seconds):
        self.job.resume()
        self.spend("training", seconds)

    def hold_up(self, phase, seconds, activity="other", doing=None, rank=None):
        rank = self.chance.randrange(4) if rank is None else rank
        self.job.activities = {rank: activity}
        self.job.halt(rank, doing=doing or _DOING[activity])
        self.spend(phase, seconds)

    def save(self, seconds):
        self.hold_up("checkpointing", seconds, "checkpoint", rank=0)
        self._saved_step = int(self.job.step)
        self.happenings["save"] += 1

    def hang(self, seconds):
        """Each is at a new line. One that comes again where an earlier one has cleared is a usual wait, and no stall."""
        self.job.lines_down += 1
        self.hold_up("stalled", seconds, doing="stuck")

    def crash(self):
        for worker in self.job.workers:
            self.job.kill(worker.rank, after=0.1)
        self.happenings["failure"] += 1

    def restart(self, seconds):
        self.crash()
        self.spend("restarting", seconds)

    def move(self, seconds):
        """It waits in a queue, with no GPUs, and then gets other nodes."""
        self.crash()
        self.spend(None, seconds)
        self.nodes = [self.job.add_node() for _ in self.nodes]

    def finish(self):
        self.job.finish()
        self.number_steps_anew()

    def number_steps_anew(self):
        self._saved_step = self._highest_step = 0

    def rest_until(self, end):
        self.spend(None, end - self.job.now)


def random_life(seed, seconds):
    chance = random.Random(seed)
    options = {"per_node": chance.choice((1, 2, 4)), "log_every": chance.choice((1, 10, 25)), "is_starved": True}
    life, between = Life(f"job{seed}", seed, luck=0.005, **options), chance.randrange
    life.start(between(30, 240))
    while life.job.now < seconds - 1600:
        life.train(between(120, 400))
        match chance.choice(("save", "save", "save", "data", "evaluation", "debugger", "hang", "crash", "move")):
            case "save":
                life.save(between(6, 120))
            case "data":
                life.hold_up("waiting", between(6, 120), "data")
            case "evaluation":
                life.hold_up("paused", between(15, 240), chance.choice(("evaluation", "other")))
            case "debugger":
                life.hold_up("paused", between(30, 240), doing="debugger")
            case "hang":
                life.hang(between(45, 500))
                if chance.random() < 0.5:
                    life.restart(between(6, 60))
                    life.start(between(30, 240))
            case ending:
                (life.restart if ending == "crash" else life.move)(between(6, 200))
                life.start(between(30, 240))
    life.train(seconds - 120 - life.job.now)
    life.finish()
    life.rest_until(seconds)
    return life


def _through_the_rules(lives, questions, seconds, program="promtool"):
    for life in lives:
        life.rest_until(seconds)
    series = [entry for life in lives for entry in input_series(life.scrapes)]
    return ask(
        series, questions, seconds, interval=TICK, rule_files=[*RULES, GOODPUT_RULES], turn=TURN, program=program
    )


def accounts_of(lives, program="promtool"):
    """By job: each phase's seconds for one rank, and the count of each event."""
    questions = {"phases": f"sum_over_time({GPU_SECONDS}[1d]) / 4", "events": f"sum_over_time({HAPPENINGS}[1d])"}
    said = {life.job.name: Counter() for life in lives}
    for labels, value in _through_the_rules(lives, questions, max(life.job.now for life in lives) + 3 * TURN, program):
        said[labels["training_job"]][labels.get("phase") or labels["event"]] = value
    return said


def recorded(life):
    """Every sample of the series that `goodput` reads, by name and labels."""
    dated = 'max_over_time(({} * on () group_left (at) count_values("at", vector(time())))[1d:{}s])'
    questions = {name: dated.format(name, TURN) for name in (GPU_SECONDS, HAPPENINGS)}
    samples = defaultdict(list)
    for labels, value in _through_the_rules([life], questions, life.job.now + 3 * TURN):
        kept = tuple((label, labels[label]) for label in ("phase", "event") if label in labels)
        samples[labels["question"], kept].append((int(labels["at"]), round(value)))
    return samples
