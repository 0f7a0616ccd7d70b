"""One look at one job: what our own Prometheus says of it, and what its nodes show."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from nccl_exporter.blame import Status
from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.inspected import findings
from nccl_exporter.responder.page_history import PAGE_DUE
from nccl_exporter.responder.webhook import INCIDENT_ALERTS, STALL_ALERT
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import Client
from nccl_exporter.sources.remote.nodes import NodeAsker
from nccl_exporter.sources.remote.prometheus import (
    JOB_SERIES,
    NODE_SERIES,
    DaemonUrls,
    Labels,
    Prometheus,
    locate,
    require_one_cluster,
    selector,
)
from nccl_exporter.sources.remote.targets import Target

_LOOKS_AT_ONCE = _NODES_CHECKED = 8
_NO_JOB = "/"  # keeps a node's answer short
_ADDRESSES_KEPT = 5.0  # The list of a large fleet's targets is megabytes long.
_FINDS_RANKS = re.compile("processes|probe|kubernetes|slurm")  # or tells their job's name


@dataclass(frozen=True)
class Look:
    time: float  # by our own clock, just before the nodes were asked
    job: WholeJob | None = None
    targets: tuple[Target, ...] = ()  # none if Prometheus knows no such job
    problem: str = ""  # why it cannot be told how the job is
    alerts: frozenset[str] = frozenset()  # those about the job that our own Prometheus has firing
    is_page_due: bool = False  # A page stays open for a while after the rules would no longer send it.

    @property
    def is_paging(self) -> bool:
        return STALL_ALERT in self.alerts and self.is_page_due

    def by_our_clock(self, node_time: float) -> float:
        return node_time + self._clock_offset

    def first_start_after(self, moment: float) -> float | None:
        """When the first of its ranks began a later attempt, if any has."""
        starts = (self.by_our_clock(rank.attempt_began) for rank in self.job.ranks.values()) if self.job else ()
        return min((start for start in starts if start > moment), default=None)

    @cached_property
    def _clock_offset(self) -> float:
        return self.time - median(node.time + node.age for node in self.job.bundle.nodes) if self.job else 0


class JobPoller:
    def __init__(
        self,
        prometheus: Prometheus,
        cluster: str | None,
        nodes: Client,
        timeout: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._prometheus, self._cluster, self._nodes = prometheus, cluster, nodes
        self._timeout, self._clock = timeout, clock
        self._turns, self._refreshing = asyncio.Semaphore(_LOOKS_AT_ONCE), asyncio.Lock()
        self._addresses = DaemonUrls({}, {})
        self._addresses_at = float("-inf")

    async def look(self, key: JobKey) -> Look:
        labels = {"cluster": self._cluster, "training_namespace": key.namespace, "training_job": key.name}
        async with self._turns:
            try:
                series = await self._prometheus.recent_series(JOB_SERIES, **labels)
                if not series:
                    await self._known_nodes()  # A Prometheus that knows no node at all is the wrong one, or is new.
                    return Look(self._clock())
                targets = locate(series, await self._daemon_urls(), self._nodes.scheme)
                firing = selector("ALERTS", alertstate="firing", **labels)
                found = await self._prometheus.query(f"{firing} or {selector(PAGE_DUE, **labels)}")
            except InputError as error:
                return Look(self._clock(), problem=str(error))
            asked = self._clock()
            job, problem = await self._ask(targets, key, asked)
        alerts = frozenset(each["alertname"] for each in found).intersection(INCIDENT_ALERTS)
        return Look(asked, job, tuple(targets), problem, alerts, any(each["__name__"] == PAGE_DUE for each in found))

    async def check_sight(self) -> list[str]:
        """What would keep an incident from being recorded, by a question to a few of the nodes."""
        try:
            targets = locate(await self._known_nodes(), await self._daemon_urls(), self._nodes.scheme)
        except InputError as error:
            return [str(error)]
        targets = [each for each in targets if each.urls] or targets
        sample = targets[:: max(len(targets) // _NODES_CHECKED, 1)]
        nodes, unseen = await NodeAsker(self._nodes, self._timeout).ask(sample, _NO_JOB)
        problems = [(each.node, each.reason) for each in unseen]
        problems += [(each.node, "it does not accept the responder's token") for each in nodes if each.is_limited]
        return findings.by_reason(problems)

    async def _known_nodes(self) -> list[Labels]:
        if series := await self._prometheus.recent_series(NODE_SERIES, cluster=self._cluster):
            return series
        where = "" if self._cluster is None else f" with the label cluster={self._cluster!r}"
        raise InputError(f"the responder's Prometheus has scraped no nccl-exporter{where} in the last 15 minutes")

    async def _daemon_urls(self) -> DaemonUrls:
        async with self._refreshing:
            if not 0 <= self._clock() - self._addresses_at < _ADDRESSES_KEPT:
                # Another cluster has the same job ids, and may have the same node names.
                if self._cluster is None:
                    require_one_cluster(await self._prometheus.query(f"group by (cluster) ({NODE_SERIES})"))
                self._addresses = await self._prometheus.daemon_urls(self._cluster, self._nodes.scheme)
                self._addresses_at = self._clock()
            return self._addresses

    async def _ask(self, targets: list[Target], key: JobKey, now: float) -> tuple[WholeJob | None, str]:
        nodes, unseen = await NodeAsker(self._nodes, self._timeout).ask(targets, job_title(*key))
        jobs = await asyncio.to_thread(jobs_of, nodes, unseen, round(now, 2))
        # A name with a slash in it can spell another job's title.
        job = next((job for job in jobs if job.key == key), None)
        gaps = [(each.node, each.reason) for each in unseen]
        gaps += [(node.node, spot) for node in nodes for spot in node.blind_spots if _FINDS_RANKS.search(spot)]
        if (gaps and not job) or (job and job.status is Status.UNKNOWN):
            return job, "; ".join(["too little of the job is in sight", *findings.by_reason(gaps)[:3]])
        return job, ""
