"""Seeded incidents: a job, a fault, what else goes wrong around it, and every scrape of its nodes."""

import random
from dataclasses import dataclass, field
from itertools import count, islice

from lab.simulation.faults import HARMLESS, KINDS, Strike
from lab.simulation.job import Job
from lab.simulation.node import USED_PORT
from lab.simulation.schedule import Layout
from nccl_exporter.blame import JobEvidence, Kind, judge
from nccl_exporter.outputs.metrics.exposition import samples

SCRAPE_INTERVAL = 15
DURATION = 300
LAYOUTS = [Layout(*sizes) for sizes in ((1, 1, 8), (2, 1, 4), (4, 1, 4), (2, 2, 2), (2, 4, 2), (4, 2, 2), (1, 4, 3))]
FAULTS = tuple(KINDS)
# Each befalls an incident with this probability.
DISTURBANCES = {"job_restart": 0.3, "earlier_pause": 0.3, "exporter_restart": 0.15, "failed_scrape": 0.15, "missing_node": 0.15, "old_flap": 0.15}  # fmt: skip
DISTURBANCES |= {"skewed_clocks": 0.3, "resize": 0.15}


@dataclass
class Incident:
    name: str
    fault: str
    disturbances: set
    at: int = 0
    culprits: set = field(default_factory=set)
    lost_node: str | None = None
    broken_node: str | None = None
    waiters_in_sight: bool = False
    # All that were named at any time after the fault: by `judge` on every node's evidence, and by a node alone.
    judged: set = field(default_factory=set)
    judged_nodes: set = field(default_factory=set)
    named_by_nodes: set = field(default_factory=set)
    # Not to be paged about, but they do hold the job up: a rank that writes a checkpoint, or those of a lost node.
    holding_up: set = field(default_factory=set)
    # For each node and time of scrape, its series and their values. A failed scrape has none.
    scrapes: dict = field(default_factory=dict)
    job: Job | None = None  # as it stands at the end

    @property
    def may_be_named(self):
        return self.culprits | self.holding_up


def simulate(seed, wanted_metrics, *, new_kernel=False):
    story = _story(seed, wanted_metrics)
    story.job.has_new_kernel = new_kernel
    story.begin()
    story.go_on()
    story.incident.job = story.job
    return story.incident


def stalled_job(seed):
    """The incident and its job, 20 s after the fault."""
    story = _story(seed, ())
    story.begin()
    return story.incident, story.job


def disturbances_of(seed):
    return _story(seed, ()).incident.disturbances


def undisturbed_seeds(fault, how_many):
    seeds = count(FAULTS.index(fault), len(FAULTS))
    return list(islice((seed for seed in seeds if not disturbances_of(seed)), how_many))


def _story(seed, wanted_metrics):
    """The faults come in turn, so any run of `len(FAULTS)` seeds has them all."""
    chance = random.Random(seed)
    disturbances = {name for name, probability in DISTURBANCES.items() if chance.random() < probability}
    incident = Incident(f"job{seed}", FAULTS[seed % len(FAULTS)], disturbances)
    layout = chance.choice(LAYOUTS)
    per_node = chance.choice([size for size in (2, 4, 8) if size < layout.world_size and layout.world_size % size == 0])
    kind = KINDS[incident.fault]
    timed = chance.random() < 0.5 if kind.timed is None else kind.timed
    first = layout._replace(dp=chance.choice((2 * layout.dp, 1))) if "resize" in disturbances else layout
    first = first if first.world_size >= 2 else layout._replace(dp=2)
    job = Job(first, name=incident.name, per_node=per_node, seed=seed, timed=timed, timeout=kind.timeout)
    job.has_recorder = kind.has_recorder
    return _Story(incident, job, layout, chance, wanted_metrics)


class _Story:
    def __init__(self, incident, job, layout, chance, wanted_metrics):
        """The fault befalls the job in `layout`, which it may not have at first."""
        self.layout = layout
        self.incident, self.job, self.chance, self.wanted = incident, job, chance, wanted_metrics
        self.kind, self.phases = KINDS[incident.fault], {}

    def begin(self):
        incident, job, chance = self.incident, self.job, self.chance
        culprit = chance.choice(range(self.layout.world_size))
        self.skew(job.nodes)
        self.wait(15)
        if "old_flap" in incident.disturbances:
            chance.choice(job.nodes).port_errors[USED_PORT] += 1
            self.wait(30)
        if incident.disturbances & {"job_restart", "resize"}:
            self.restart_job()
        self.wait(chance.randrange(15, 30))
        if "earlier_pause" in incident.disturbances and incident.fault != "pause":
            # Old scrapes of this pause then lie beside new ones of the fault.
            job.halt(chance.choice(range(len(job.workers))))
            self.wait(chance.randrange(12, 20))
            job.resume()
            self.wait(chance.randrange(1, 4))
        if self.kind.at_start:
            self.restart_job()
        if "missing_node" in incident.disturbances:
            chance.choice(self.other_workers(culprit)).node.reachable = False
        self.strike(culprit)
        self.wait(20)
        views = [view for node in job.nodes if node.reachable and node.snapshot for view in node.snapshot.jobs]
        incident.waiters_in_sight = any(view.is_stalled or view.evidence.waiting for view in views)

    def go_on(self):
        lasts = self.kind.lasts
        if lasts == 20:
            self.job.resume()
        self.wait(self.chance.randrange(15 if lasts else 40))
        self.disturb_scrapes()
        if lasts:
            self.wait(self.incident.at + lasts - int(self.job.now))
            self.job.resume()
        self.wait(DURATION - int(self.job.now))

    def strike(self, culprit):
        incident, strike = self.incident, Strike(self.job, culprit, self.chance)
        incident.at = int(self.job.now)
        self.kind.strike(strike)
        incident.lost_node, incident.broken_node = strike.lost_node, strike.broken_node
        if incident.fault in HARMLESS:
            incident.holding_up = strike.culprits
        else:
            incident.culprits, incident.holding_up = strike.culprits, strike.holding_up

    def restart_job(self):
        """A rank dies, and the job starts again in another order, with one node replaced."""
        job = self.job
        first = self.chance.choice(range(len(job.workers)))
        job.kill(first)
        for rank in set(range(len(job.workers))) - {first}:
            job.kill(rank, after=self.chance.uniform(0.5, 4), exit_code=-15)
        self.wait(6)
        used = list(dict.fromkeys(worker.node for worker in job.workers))
        nodes = self.chance.sample(used, len(used) - 1)
        needed = self.layout.world_size // job.per_node
        new = self.skew([job.add_node() for _ in range(max(needed - len(nodes), 1))])
        job.launch([*nodes[: needed - 1], *new], self.layout)

    def skew(self, nodes):
        """Ahead only, since simulated time begins at 0."""
        for node in nodes if "skewed_clocks" in self.incident.disturbances else ():
            node.clock_error = self.chance.uniform(0, 30)
        return nodes

    def disturb_scrapes(self):
        for name in sorted(self.incident.disturbances & {"exporter_restart", "failed_scrape"}):
            node = self.chance.choice(self.job.nodes)
            reachable, node.reachable = node.reachable, False
            self.wait(SCRAPE_INTERVAL)
            node.reachable = reachable
            if name == "exporter_restart":
                node.restart_exporter()

    def other_workers(self, rank):
        return [worker for worker in self.job.workers if worker.node is not self.job.workers[rank].node]

    def wait(self, seconds):
        for _ in range(seconds):
            self.job.run(1)
            now = int(self.job.now)
            if self.incident.at:
                self.note_verdicts()
            for node in self.job.nodes:
                if node not in self.phases:
                    self.phases[node] = self.chance.randrange(SCRAPE_INTERVAL)
                if now % SCRAPE_INTERVAL == self.phases[node]:
                    self.incident.scrapes.setdefault(node.name, {})[now] = (
                        scrape_of(node, self.wanted) if node.reachable else {}
                    )

    def note_verdicts(self):
        verdict = judge(JobEvidence.join(*self.job.evidence_by_node()))
        self.incident.judged.update(verdict.suspects)
        self.incident.judged_nodes.add(verdict.broken_node if verdict.kind is Kind.HARDWARE else "")
        stalls = [view.verdict for node in self.job.nodes for view in node.snapshot.jobs if view.is_stalled]
        self.incident.named_by_nodes.update(rank for stall in stalls for rank in stall.suspects)


def scrape_of(node, wanted):
    """With the per-group series off, which paging must not need."""
    return {
        (metric.name, tuple(zip(metric.labels, labels, strict=True))): float(value)
        for metric, labels, value in samples(node.snapshot, groups=False)
        if metric.name in wanted and value is not None
    }
