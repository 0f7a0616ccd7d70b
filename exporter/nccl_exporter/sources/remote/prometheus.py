"""Asks Prometheus: for values, and for the nodes that it scrapes."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import answers_to
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import Client
from nccl_exporter.sources.remote.json_api import JsonApi
from nccl_exporter.sources.remote.targets import DAEMON_PORT, Target

JOB_SERIES, NODE_SERIES = "nccl_job_paging_enabled", "nccl_exporter_build_info"
Labels = dict[str, str]  # one that a series lacks reads as ""
ADDRESS_SERIES = "nccl_exporter_address_info"
UrlsOfTargets = dict[tuple[str, str], list[str]]  # by the labels `job` and `instance`

_T = TypeVar("_T")
_LEAST_PATIENCE = 30.0
# Far beyond any count of seconds, and near enough that no quotient of two overflows.
_LARGEST_FIGURE, _DECIMALS_KEPT = 1e18, 9
_IP_AND_PORT = re.compile(r"([0-9.]+|\[[0-9a-f:.]+\]):[0-9]+")
# As long as the rules remember a node that has vanished.
_RECENT = "group by (cluster, job, instance, node, training_namespace, training_job) (last_over_time({}[15m]))"


class DaemonUrls(NamedTuple):
    scraped: UrlsOfTargets  # from the list of targets
    advertised: UrlsOfTargets  # by the daemons' own word


class _Answer(Struct, Generic[_T]):
    data: _T


class _Series(Struct):
    metric: dict[str, str]
    value: tuple[float, str] = (0, "NaN")


class _Vector(Struct):
    result: list[_Series]


class _Scraped(Struct, rename="camel"):
    labels: dict[str, str]
    scrape_url: str


class _Targets(Struct, rename="camel"):
    active_targets: list[_Scraped]


class _Alertmanager(Struct):
    url: str


class _Alertmanagers(Struct, rename="camel"):
    active_alertmanagers: list[_Alertmanager]


class _Config(Struct):
    yaml: str


class Prometheus:
    def __init__(self, url: str, client: Client, timeout: float) -> None:
        self._api = JsonApi("Prometheus", url, client, max(timeout, _LEAST_PATIENCE))

    async def targets(self, job: str | None, cluster: str | None, scheme: str) -> list[Target]:
        """The job's nodes, or every node if it knows no such job, which may have started a moment ago."""
        found = [
            each
            for each in (await self.recent_series(JOB_SERIES, cluster=cluster) if job else ())
            if answers_to(job, JobKey(each["training_namespace"], each["training_job"]), "")
        ]
        series = found or await self.recent_series(NODE_SERIES, cluster=cluster)
        if not series:
            raise InputError("this Prometheus has scraped no nccl-exporter in the last 15 minutes")
        require_one_cluster(series)
        return locate(series, await self.daemon_urls(cluster, scheme), scheme)

    async def recent_series(self, metric: str, **labels: str | None) -> list[Labels]:
        return await self.query(_RECENT.format(selector(metric, **labels)))

    async def query(self, expression: str) -> list[Labels]:
        return [defaultdict(str, series.metric) for series in await self._series(expression)]

    async def values(self, expression: str, at: float | None = None) -> list[tuple[Labels, float]]:
        """Each is a number that can be added up and rounded."""
        found = await self._series(expression, at)
        return [(defaultdict(str, series.metric), self._figure(series.value[1])) for series in found]

    async def time(self) -> float:
        found = await self.values("vector(time())")
        if len(found) != 1:
            raise self._api.refusal("it does not tell the time")
        return found[0][1]

    async def _series(self, expression: str, at: float | None = None) -> list[_Series]:
        return (await self._get("query", _Vector, query=expression, **{"time": str(at)} if at else {})).result

    def _figure(self, text: str) -> float:
        with suppress(ValueError):
            if abs(value := float(text)) <= _LARGEST_FIGURE:
                return round(value, _DECIMALS_KEPT)
        raise self._api.refusal(f"it answers {text[:20]!r} where a figure should be")

    async def daemon_urls(self, cluster: str | None, scheme: str) -> DaemonUrls:
        """`instance` is often relabelled to the node's name, so it may be no address."""
        advertised: UrlsOfTargets = {}
        for each in await self.query(selector(ADDRESS_SERIES, cluster=cluster)):
            if _IP_AND_PORT.fullmatch(each["address"]):
                advertised.setdefault((each["job"], each["instance"]), []).append(f"{scheme}://{each['address']}")
        return DaemonUrls(await self._scraped_urls(), advertised)

    async def _scraped_urls(self) -> UrlsOfTargets:
        try:
            scraped = await self._get("targets", _Targets, state="active")
        except InputError:
            return {}  # What only stores series, as Mimir does, has no targets.
        urls: UrlsOfTargets = {}
        for target in scraped.active_targets:
            url = target.scrape_url.partition("?")[0].removesuffix("/metrics")
            urls.setdefault((target.labels.get("job", ""), target.labels.get("instance", "")), []).append(url)
        return urls

    async def alertmanager_urls(self) -> list[str]:
        """Those to which it sends. There are none only if it is set up to send to none."""
        active = (await self._get("alertmanagers", _Alertmanagers)).active_alertmanagers
        if not active and re.search(r"^  alertmanagers:", (await self._get("status/config", _Config)).yaml, re.M):
            raise self._api.refusal("it has found none of its Alertmanagers")
        return [re.sub(r"/api/v\d/alerts$", "", each.url) for each in active]

    async def _get(self, route: str, kind: type[_T], **parameters: str) -> _T:
        return (await self._api.get(f"api/v1/{route}", _Answer[kind], **parameters)).data  # type: ignore[valid-type]


def selector(metric: str, **labels: str | None) -> str:
    """A JSON string is also one of PromQL's, so a job's name stays a name."""
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items() if value is not None)
    return f"{metric}{{{','.join(pairs)}}}"


def require_one_cluster(series: list[Labels]) -> None:
    if len(clusters := sorted({each["cluster"] for each in series})) > 1:
        raise InputError(f"choose a cluster with --cluster: {', '.join(map(repr, clusters))}")


def locate(series: list[Labels], known: DaemonUrls, scheme: str) -> list[Target]:
    scraped_jobs = {job for job, _ in known.scraped}
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for each in series:
        instance = each["instance"]
        guess = f"{scheme}://{instance}" + ("" if instance.rpartition(":")[2].isdecimal() else f":{DAEMON_PORT}")
        if each["job"] in scraped_jobs:
            # The address of a target that has gone may be some other program's by now.
            urls = known.scraped.get((each["job"], instance), [])
        else:
            urls = known.advertised.get((each["job"], instance), [guess])
        nodes[each["node"] or instance].update(dict.fromkeys(urls))
    return [Target(node, tuple(urls)) for node, urls in sorted(nodes.items())]
