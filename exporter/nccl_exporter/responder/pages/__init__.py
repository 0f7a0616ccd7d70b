"""The responder's HTML. Every link is relative, so that a proxy may serve it under any path."""

import gzip
import zlib
from collections import Counter
from functools import partial
from sqlite3 import Connection
from typing import Any, NamedTuple

from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.html import render
from nccl_exporter.outputs.inspected import as_html
from nccl_exporter.outputs.inspected.findings import duration
from nccl_exporter.responder.query import FILTERS, Query
from nccl_exporter.responder.records import FROM_PROMETHEUS, ActionRecord, Incident, Outcome, Result
from nccl_exporter.responder.store import journal, search
from nccl_exporter.sources.bundles import decode_bundle
from nccl_exporter.sources.inputs import InputError

USUAL_PERIOD, ROWS = "7d", 50
_PERIODS = {"24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days", "all": "All that is kept"}
_TOP, _MOST_ROWS = 6, 100_000
# Each table of what was named, and the filter that chooses the incidents of one of its rows.
_FILTER_OF = {"line": "line", "node": "against", "lost_node": "lost_node", "gpu": "gpu"}
_STYLE = "responder/pages/pages.css"


class Overview(NamedTuple):
    incidents: list[Incident]  # one more than is shown, if there are more
    losses: list[search.Loss]
    offenders: dict[str, list[search.Offender]]  # one more than is shown, if there are more
    actions: dict[int, list[ActionRecord]]  # by incident, less the refusals
    # These two ignore the filters.
    open: list[Incident]
    is_empty: bool


def read_overview(db: Connection, query: Query) -> Overview:
    listed = search.listed(db, query.choice, query.limit + 1, query.before)
    return Overview(
        listed,
        search.losses(db, query.choice),
        {kind: _offenders(db, kind, query) for kind in _FILTER_OF},
        {each.id: [act for act in journal.of_incident(db, each.id) if act.result != Result.REFUSED] for each in listed},
        open=search.listed(db, search.Choice(outcome=Outcome.OPEN), _TOP + 1),
        is_empty=not search.listed(db, search.Choice(), 1),
    )


def _offenders(db: Connection, kind: str, query: Query) -> list[search.Offender]:
    # Under its own filter a table has one row. Another row's link would replace the filter, and lead to more.
    chosen = query.words[_FILTER_OF[kind]]
    found = search.offenders(db, kind, query.choice, _MOST_ROWS if chosen or query.whole_table == kind else _TOP + 1)
    return [each for each in found if each.name == chosen] if chosen else found


def overview(query: Query, found: Overview, problems: list[str], last_miss: tuple[float, str] | None) -> str:
    by_cause: Counter[str] = Counter()
    for loss in found.losses:
        by_cause[loss.cause] += loss.incidents
    period = query.words["period"]
    return _render(
        "overview.html",
        query=query,
        found=found,
        problems=problems,
        last_miss=last_miss,
        top=_TOP,
        filter_of=_FILTER_OF,
        whole_table=query.whole_table if query.whole_table in (*_FILTER_OF, "losses") else "",
        no_namespace=search.NO_NAMESPACE,
        results=list(Result),
        periods=_PERIODS if period in _PERIODS else _PERIODS | {period: f"Last {period}"},
        causes=sorted({*by_cause, query.words["cause"]} - {""}),
        outcomes=list(Outcome),
        is_filtered=any(query.words[name] for name in (*FILTERS, "from", "to")),
        count=by_cause.total(),
        gpu_hours=sum(loss.gpu_hours for loss in found.losses),
        whole_gpu_hours=sum(loss.whole_gpu_hours for loss in found.losses),
    )


def report(incident: Incident, actions: list[ActionRecord], gzipped_bundle: bytes | None) -> str:
    without_bundle = partial(_render, "without_bundle.html", incident=incident, actions=actions)
    if incident.certainty == FROM_PROMETHEUS and gzipped_bundle is None:
        return without_bundle(missing="none: it was over before the nodes were asked, so this is Prometheus's record")
    if gzipped_bundle is None:
        return without_bundle(missing="dropped, to keep the database under its size cap")
    try:
        job = WholeJob(decode_bundle([gzip.decompress(gzipped_bundle)]))
    except (OSError, EOFError, zlib.error, InputError):
        return without_bundle(missing="its stored bundle is damaged, and cannot be shown")
    values = {"incident": incident, "actions": actions, "duration": duration}
    return as_html.one_job(job, "responder/pages/incident.html", (_STYLE,), **values)


def not_recorded(key: JobKey) -> str:
    return _render("not_recorded.html", key=key, title=job_title(*key))


def _render(name: str, **values: Any) -> str:
    return render(f"responder/pages/{name}", styles=(as_html.STYLE, _STYLE), duration=duration, **values)
