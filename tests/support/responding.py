"""The responder's parts in one process, on the clock of a simulated job."""

import asyncio
import gzip
from contextlib import closing, contextmanager

from lab.simulation.inspected import answers
from lab.simulation.job import NAMESPACE
from lab.simulation.node import USED_PORT
from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import UnseenNode
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.responder.actions.actor import Actor, Policy
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.responder.job_poller import Look
from nccl_exporter.responder.metrics import Counters
from nccl_exporter.responder.recorder import Recorder
from nccl_exporter.responder.store import Store, incidents, journal, search
from nccl_exporter.sources.bundles import decode_bundle
from nccl_exporter.sources.remote.targets import Target

BUDGET = journal.Budget(job=2, cluster=10)


class Scene:
    """Set `alerts`, `is_page_due` and `past_pages` to what Prometheus is to say."""

    def __init__(self, job, store, runner, schedulers, policy, interval):
        self.job, self.store, self._run = job, store, runner.run
        self.alerts, self.is_page_due, self.problem, self.others = {"NcclJobStalled"}, True, "", []
        self.key = JobKey(NAMESPACE, job.nodes[0].snapshot.jobs[0].key.name)
        self.counters = Counters()
        self._actor = Actor(
            store, schedulers, policy, self.counters, self._require_no_silence, clock=lambda: self.job.now + self.delay
        )
        self._recorder = Recorder(store, self, self, self._actor, self.counters, interval)
        self._script, self.is_silenced, self.past_pages = None, False, []
        self.delay, self.urls = 0, [f"http://192.0.2.{n}:10128" for n in range(8)]

    async def look(self, key):
        if self._script:
            next(self._script, None)
            self.job.run(10)
        now, nodes = self.job.now, [node for job in (self.job, *self.others) for node in job.nodes]
        if self.problem:
            return Look(now, problem=self.problem)
        unseen = [UnseenNode(node.name, "down") for node in nodes if not node.reachable]
        jobs = jobs_of(answers(node for node in nodes if node.reachable), unseen, now)
        targets = tuple(Target(node.name, (url,)) for node, url in zip(nodes, self.urls, strict=False))
        job = next((job for job in jobs if job.key == key), None)
        return Look(now, job, targets, "", frozenset(self.alerts), self.is_page_due)

    async def since(self, key, after):
        return [page for page in self.past_pages if page.until > after]

    async def _require_no_silence(self, _):
        if self.is_silenced:
            raise Refused("silenced")

    def page(self):
        return self._run(self._recorder.deliver(self.key))[0]

    def follow(self, seconds):
        """As the recorder does, with a look every 10 s."""
        for _ in range(0, seconds, 10):
            for job in (self.job, *self.others):
                job.run(10)
            self._run(self._actor.consider(self.key, *self._run(self._recorder.advance(self.key))))

    def follow_by_itself(self, script):
        """The recorder's own loop, until it gives up. `script` takes a step before each look but the page's."""

        async def page_and_wait():
            await self._recorder.deliver(self.key)
            self._script = script
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

        self._run(page_and_wait())

    @property
    def incidents(self):
        return self.store.transact(lambda db: search.listed(db, search.Choice(), 100))[::-1]

    @property
    def actions(self):
        found = (self.store.transact(lambda db, each=each: journal.of_incident(db, each.id)) for each in self.incidents)
        return [action for actions in found for action in actions]

    def named(self, kind):
        return self.store.transact(lambda db: search.offenders(db, kind, search.Choice(), 100))


@contextmanager
def responding(job, folder, schedulers=(), *, budget=BUDGET, after=30, is_dry_run=False, interval=1e9):
    with closing(Store(folder)) as store, asyncio.Runner() as runner:
        yield Scene(job, store, runner, dict(schedulers), Policy(budget, after, is_dry_run), interval)


def kill_all(job, **options):
    for worker in job.workers:
        job.kill(worker.rank, **options)


def restart(job):
    kill_all(job)
    job.run(2)
    job.launch(job.nodes)


def break_port(job):
    job.run(20)
    job.hang_network(5)
    job.nodes[1].port_errors[USED_PORT] += 1
    job.run(10)


def break_gpu_and_halt(job):
    job.halt(5)
    job.nodes[1].raise_xid(1, job.now)


def stored_job(scene, number=1):
    bundle = scene.store.transact(lambda db: incidents.gzipped_bundle(db, number))
    return WholeJob(decode_bundle([gzip.decompress(bundle)]))
