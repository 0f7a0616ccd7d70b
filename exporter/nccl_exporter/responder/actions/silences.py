"""Whether a job's page is silenced. Whoever silenced it may be debugging the hang."""

import asyncio
from collections.abc import Sequence

from msgspec import Struct

from nccl_exporter.events.base import JobKey
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.responder.webhook import STALL_ALERT
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import Client
from nccl_exporter.sources.remote.json_api import JsonApi
from nccl_exporter.sources.remote.prometheus import Prometheus

_ANSWER_SECONDS = 5
_UNCHECKED = "it cannot be told whether the page is silenced"


class _Status(Struct, rename="camel"):
    silenced_by: list[str] | None = None


class _Alert(Struct):
    labels: dict[str, str]
    status: _Status


class Silences:
    def __init__(self, prometheus: Prometheus, urls: Sequence[str], client: Client, cluster: str | None) -> None:
        """With no `urls`, it asks the Alertmanagers to which Prometheus sends."""
        self._prometheus, self._client, self._cluster = prometheus, client, cluster
        self._named = list(map(self._api, urls))

    async def require_none(self, key: JobKey) -> None:
        """Raises Refused, also if it cannot be told."""
        try:
            alertmanagers = self._named or list(map(self._api, await self._prometheus.alertmanager_urls()))
        except InputError as error:
            raise Refused(f"{_UNCHECKED}: {error}; --alertmanager says where to ask") from None
        # Replicas share their silences, so one answer is enough.
        answers = await asyncio.gather(*(self._pages(each, key) for each in alertmanagers))
        pages = [page for answer in answers if isinstance(answer, list) for page in answer]
        if any(page.status.silenced_by for page in pages):
            raise Refused("the page is silenced in Alertmanager")
        if alertmanagers and not pages:
            problem = next((each for each in answers if isinstance(each, str)), "no Alertmanager has the page")
            raise Refused(f"{_UNCHECKED}: {problem}; --alertmanager says where to ask")

    def _api(self, url: str) -> JsonApi:
        return JsonApi("Alertmanager", url, self._client, _ANSWER_SECONDS)

    async def _pages(self, alertmanager: JsonApi, key: JobKey) -> list[_Alert] | str:
        """Returns the problem, where there is no answer."""
        try:
            alerts = await alertmanager.get("api/v2/alerts", list[_Alert], filter=f'alertname="{STALL_ALERT}"')
        except InputError as error:
            return str(error)
        return [
            each
            for each in alerts
            if (each.labels.get("training_namespace", ""), each.labels.get("training_job")) == key
            and self._cluster in (None, each.labels.get("cluster"))
        ]
