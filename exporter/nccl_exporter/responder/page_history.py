"""What our own Prometheus remembers of a job's latest stall and latest failure, if it alerted on them."""

import time
from collections.abc import Callable
from typing import NamedTuple

from nccl_exporter.events.base import JobKey
from nccl_exporter.responder.webhook import INCIDENT_ALERTS, STALL_ALERT
from nccl_exporter.sources.remote.prometheus import Labels, Prometheus, selector

PAGE_DUE = "nccl_job:page_due:info"
LAST_WORDS = 10.0  # by which a launcher's last words about one attempt can follow the start of the next
_LAST_HOUR = "[1h:5s]"
_ATTEMPT, _STALL = "nccl_job:start_timestamp_seconds:max", "nccl_job:stall_start_timestamp_seconds:min"
_PROGRESS, _ROOT_CAUSE = "nccl_job:last_progress_timestamp_seconds:max", "nccl_job:root_cause:timestamp_seconds"


class PastPage(NamedTuple):
    """Times are by our own clock."""

    is_stall: bool
    began: float
    until: float
    attempt_began: float | None
    moved_at: float | None  # the last progress of that attempt
    gpus: int
    cause: str  # of a failure, or of a dispute between the ranks
    suspects: list[Labels]  # as the rules name them, each with its node and GPU
    breakdowns: list[Labels]  # of the node that the rules name


class PageHistory:
    def __init__(self, prometheus: Prometheus, cluster: str | None, clock: Callable[[], float] = time.time) -> None:
        self._prometheus, self._cluster, self._clock = prometheus, cluster, clock

    async def since(self, key: JobKey, after: float) -> list[PastPage]:
        """Those that lasted beyond `after`, the earlier first. Raises InputError."""
        labels = {"cluster": self._cluster, "training_namespace": key.namespace, "training_job": key.name}
        its_time = await self._prometheus.time()
        job = _JobHistory(self._prometheus, labels, self._clock() - its_time)
        found = [await job.stall(after), await job.failure(after)]
        return sorted(filter(None, found), key=lambda page: page.until)


class _JobHistory:
    def __init__(self, prometheus: Prometheus, labels: dict[str, str | None], ahead: float) -> None:
        """`ahead` is how far our clock is ahead of Prometheus's."""
        self._prometheus, self._labels, self._ahead = prometheus, labels, ahead

    async def stall(self, after: float) -> PastPage | None:
        paging = self._while_firing(PAGE_DUE, STALL_ALERT)
        last = await self._value(f"max_over_time({paging}{_LAST_HOUR})")
        began = last and await self._value(self._series(_STALL), last)
        if not last or not began or began + self._ahead <= after:
            return None
        # The verdict is the one that was sent. As a stall ends, the nodes' views are of different moments.
        sent = await self._value(f"min_over_time(({paging} > {began}){_LAST_HOUR})") or last
        until = await self._value(self._series("nccl_job:oldest_view:timestamp_seconds"), last) or last
        disputes = await self._rows("nccl_job:dispute:info", sent)
        page = await self._page(began, max(until, began), min((each["cause"] for each in disputes), default=""), sent)
        suspects = await self._placed(await self._rows("nccl_rank:suspect:info", sent), sent)
        breakdowns = await self._rows("nccl_node:suspect:info", sent)
        return page._replace(is_stall=True, suspects=suspects, breakdowns=breakdowns)

    async def failure(self, after: float) -> PastPage | None:
        alerting = self._while_firing(_ROOT_CAUSE, *(name for name in INCIDENT_ALERTS if name != STALL_ALERT))
        last = await self._value(f"max_over_time({alerting}{_LAST_HOUR})")
        roots = await self._prometheus.values(self._series(_ROOT_CAUSE), last) if last else []
        if not last or not roots or roots[0][1] + self._ahead <= after:
            return None
        root, failed = roots[0]
        before = failed - LAST_WORDS
        began = await self._value(self._series(_STALL), before) or failed
        page = await self._page(min(began, failed), failed, root["cause"], before)
        return page._replace(suspects=await self._placed(await self._rows("nccl_rank:root_suspect:info", last), before))

    async def _page(self, began: float, until: float, cause: str, at: float) -> PastPage:
        """With the attempt that ran at `at`."""
        attempt = await self._value(self._series(_ATTEMPT), at)
        of_attempt = f"({self._series(_PROGRESS)} and on () {self._series(_ATTEMPT)} < {at})"
        moved = await self._value(f"max_over_time({of_attempt}{_LAST_HOUR})")
        # A world's size is only a claim.
        seen = await self._value(f"sum({self._series('nccl_job:ranks:sum')})", at) or 0
        lost = await self._value(f"sum({self._series('nccl_node:unreachable_ranks:max')})", at) or 0
        attempt, moved = (each and each + self._ahead for each in (attempt, moved))
        return PastPage(
            False, began + self._ahead, until + self._ahead, attempt, moved, int(seen + lost), cause, [], []
        )

    async def _placed(self, suspects: list[Labels], at: float) -> list[Labels]:
        ranks = await self._rows("nccl_rank_info", at) if suspects else []
        for suspect in suspects:
            places = [
                each for each in ranks if each["rank"] == suspect["rank"] and suspect["node"] in ("", each["node"])
            ]
            # The nodes of an earlier attempt can still show the same rank.
            if len({each["node"] for each in places}) == 1:
                suspect.update(node=places[0]["node"], uuid=places[0]["uuid"])
        return suspects

    def _series(self, metric: str, **more: str) -> str:
        return selector(metric, **self._labels, **more)

    def _while_firing(self, metric: str, *alerts: str) -> str:
        """The times at which `metric` was recorded while one of the alerts fired."""
        firing = " or ".join(self._series("ALERTS", alertname=name, alertstate="firing") for name in alerts)
        return f"(timestamp({self._series(metric)}) and on () ({firing}))"

    async def _value(self, expression: str, at: float | None = None) -> float | None:
        return max((value for _, value in await self._prometheus.values(expression, at)), default=None)

    async def _rows(self, metric: str, at: float) -> list[Labels]:
        return [labels for labels, _ in await self._prometheus.values(self._series(metric), at)]
