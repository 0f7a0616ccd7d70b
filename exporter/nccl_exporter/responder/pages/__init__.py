"""The responder's HTML. Every link is relative, so that a proxy may serve it under any path."""

import gzip
from collections import Counter
from sqlite3 import Connection
from typing import Any, NamedTuple

from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.html import render
from nccl_exporter.outputs.inspected import as_html
from nccl_exporter.outputs.inspected.findings import duration
from nccl_exporter.responder.query import FILTERS, Query
from nccl_exporter.responder.records import ActionRecord, Incident, Outcome
from nccl_exporter.responder.store import search
from nccl_exporter.sources.bundles import decode_bundle

USUAL_PERIOD, ROWS = "7d", 50
_PERIODS = {"24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days", "all": "All that is kept"}
_TOP = 6
_STYLE = "responder/pages/pages.css"


class Overview(NamedTuple):
    incidents: list[Incident]  # one more than is shown, if there are more
    losses: list[search.Loss]
    offenders: dict[str, list[search.Offender]]
    # These two ignore the filters.
    open: list[Incident]
    is_empty: bool


def read_overview(db: Connection, query: Query) -> Overview:
    return Overview(
        search.listed(db, query.choice, query.limit + 1, query.before),
        search.losses(db, query.choice),
        {kind: search.offenders(db, kind, query.choice, _TOP) for kind in ("node", "gpu", "line")},
        open=search.listed(db, search.Choice(outcome=Outcome.OPEN), _TOP + 1),
        is_empty=not search.listed(db, search.Choice(), 1),
    )


def overview(query: Query, found: Overview) -> str:
    by_cause: Counter[str] = Counter()
    for loss in found.losses:
        by_cause[loss.cause] += loss.incidents
    period = query.words["period"]
    return _render(
        "overview.html",
        query=query,
        found=found,
        top=_TOP,
        periods=_PERIODS if period in _PERIODS else _PERIODS | {period: f"Last {period}"},
        causes=sorted({*by_cause, query.words["cause"]} - {""}),
        outcomes=list(Outcome),
        is_filtered=any(query.words[name] for name in (*FILTERS, "from", "to")),
        count=by_cause.total(),
        gpu_hours=sum(loss.gpu_hours for loss in found.losses),
    )


def report(incident: Incident, actions: list[ActionRecord], gzipped_bundle: bytes | None) -> str:
    if gzipped_bundle is None:
        return _render("without_bundle.html", incident=incident, actions=actions)
    job = WholeJob(decode_bundle([gzip.decompress(gzipped_bundle)]))
    values = {"incident": incident, "actions": actions, "duration": duration}
    return as_html.one_job(job, "responder/pages/incident.html", (_STYLE,), **values)


def not_recorded(key: JobKey) -> str:
    return _render("not_recorded.html", key=key, title=job_title(*key))


def _render(name: str, **values: Any) -> str:
    return render(f"responder/pages/{name}", styles=(as_html.STYLE, _STYLE), duration=duration, **values)
