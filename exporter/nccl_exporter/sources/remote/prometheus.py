"""The nodes to ask, from the Prometheus that scrapes them."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from typing import Generic, TypeVar

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from nccl_exporter import limits
from nccl_exporter.inspection.formats import answers_to
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import Client, describe_error, describe_status
from nccl_exporter.sources.remote.targets import DAEMON_PORT, Target

_T = TypeVar("_T")
_LEAST_PATIENCE = 30.0
# As long as the rules remember a node that has vanished.
_SERIES = "group by (cluster, job, instance, node, training_namespace, training_job) (last_over_time({}[15m]))"


class _Answer(Struct, Generic[_T]):
    data: _T


class _Series(Struct):
    metric: dict[str, str]


class _Vector(Struct):
    result: list[_Series]


class _Scraped(Struct, rename="camel"):
    labels: dict[str, str]
    scrape_url: str


class _Targets(Struct, rename="camel"):
    active_targets: list[_Scraped]


class Prometheus:
    def __init__(self, url: str, client: Client, timeout: float) -> None:
        try:
            self._url = URL(url if "://" in url else f"{client.scheme}://{url}")
        except ValueError:
            raise InputError("--prometheus is not a URL, such as http://prometheus:9090") from None
        self._client, self._timeout = client, max(timeout, _LEAST_PATIENCE)

    async def targets(self, job: str | None, cluster: str | None, scheme: str) -> list[Target]:
        """The job's nodes, or every node if it knows no such job, which may have started a moment ago."""
        selector = "" if cluster is None else f"{{cluster={json.dumps(cluster, ensure_ascii=False)}}}"
        async with self._client.session() as session:
            found = [
                each
                for each in (await self._series(session, f"nccl_job_paging_enabled{selector}") if job else ())
                if answers_to(job or "", each["training_namespace"], each["training_job"], "")
            ]
            series = found or await self._series(session, f"nccl_exporter_build_info{selector}")
            scraped: list[_Scraped] = []
            with suppress(InputError):  # What only stores series, as Mimir does, has no targets.
                scraped = (await self._get(session, "targets", _Targets, state="active")).active_targets
        if not series:
            raise InputError("this Prometheus has scraped no nccl-exporter in the last 15 minutes")
        if len(clusters := sorted({each["cluster"] for each in series})) > 1:
            raise InputError(f"choose a cluster with --cluster: {', '.join(map(repr, clusters))}")
        return _locate(series, scraped, scheme)

    async def _series(self, session: aiohttp.ClientSession, selector: str) -> list[dict[str, str]]:
        vector = await self._get(session, "query", _Vector, query=_SERIES.format(selector))
        return [defaultdict(str, series.metric) for series in vector.result]

    async def _get(self, session: aiohttp.ClientSession, route: str, kind: type[_T], **parameters: str) -> _T:
        url, name = self._url.with_query(None) / "api/v1" / route, self._client.server_name
        body = bytearray()
        try:
            async with (
                asyncio.timeout(self._timeout),
                session.get(url, params=parameters, allow_redirects=False, server_hostname=name) as response,
            ):
                if response.status != 200:
                    raise self._refusal(describe_status(response.status))
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > limits.PROMETHEUS_ANSWER_BYTES:
                        raise self._refusal("its answer has no end")
            return msgspec.json.decode(body, type=_Answer[kind]).data  # type: ignore[valid-type]
        except TimeoutError:
            raise self._refusal(f"no answer within {self._timeout:g} s") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._refusal("its answer is not Prometheus's") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self._refusal(describe_error(error)) from None

    def _refusal(self, reason: str) -> InputError:
        shown = self._url.with_user(None) if self._url.absolute else self._url
        return InputError(f"cannot ask the Prometheus at {shown}: {reason}")


def _locate(series: list[dict[str, str]], scraped: list[_Scraped], scheme: str) -> list[Target]:
    """`instance` is often relabelled to the node's name, so the list of targets is asked first."""
    urls_of = defaultdict(list)
    for target in scraped:
        url = target.scrape_url.partition("?")[0].removesuffix("/metrics")
        urls_of[target.labels.get("job", ""), target.labels.get("instance", "")].append(url)
    scraped_jobs = {job for job, _ in urls_of}
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for each in series:
        instance = each["instance"]
        guess = f"{scheme}://{instance}" + f":{DAEMON_PORT}" * (not instance.rpartition(":")[2].isdecimal())
        # The address of a target that has gone may be some other program's by now.
        urls = urls_of[each["job"], instance] if each["job"] in scraped_jobs else [guess]
        nodes[each["node"] or instance].update(dict.fromkeys(urls))
    return [Target(node, tuple(urls)) for node, urls in sorted(nodes.items())]
