"""Incidents as JSON, version 1. Keys may be added; none may be removed or change its meaning."""

from sqlite3 import Connection

from msgspec.structs import asdict

from nccl_exporter.responder.query import Query
from nccl_exporter.responder.records import Incident, Outcome
from nccl_exporter.responder.store import journal, search

SCHEMA_VERSION = 1
MOST_LISTED = 1000


def listed(db: Connection, query: Query) -> dict[str, object]:
    found = search.listed(db, query.choice, query.limit + 1, query.before)
    shown = found[: query.limit]
    return {
        "schema_version": SCHEMA_VERSION,
        "incidents": [one(db, incident) for incident in shown],
        "next_before": shown[-1].id if len(found) > len(shown) else None,
    }


def one(db: Connection, incident: Incident) -> dict[str, object]:
    return {
        "id": incident.id,
        "training_namespace": incident.training_namespace,
        "training_job": incident.training_job,
        "scheduler_job": incident.scheduler_job,
        "summary": incident.summary,
        "cause": incident.cause,
        "suspect_ranks": incident.suspect_ranks,
        "suspect_nodes": incident.suspect_nodes,
        "began": incident.began,
        "ended": None if incident.outcome is Outcome.OPEN else incident.idle_until,
        "outcome": incident.outcome,
        "idle_gpus": incident.idle_gpus,
        "idle_gpu_hours": round(incident.idle_gpu_hours, 4),
        "actions": list(map(asdict, journal.of_incident(db, incident.id))),
    }
