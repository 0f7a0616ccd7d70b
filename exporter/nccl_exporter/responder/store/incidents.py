"""Incidents and their bundles."""

import gzip
import json
from sqlite3 import Connection, DatabaseError
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.inspection.wire import encode_bundle
from nccl_exporter.responder.incident_updates import named_by
from nccl_exporter.responder.records import STOPPING_ACTIONS, Incident, Named, Outcome, Result
from nccl_exporter.responder.store import journal

_FIELDS = Incident.__struct_fields__
_LISTS = ("suspect_ranks", "suspect_nodes")
_OF_JOB = "training_namespace = ? AND training_job = ?"
_SAVE = f"""
    INSERT INTO incidents VALUES ({", ".join(f":{field}" for field in _FIELDS)})
    ON CONFLICT (id) DO UPDATE SET {", ".join(f"{field} = :{field}" for field in _FIELDS[1:])}
"""
_PAGE_LAG = 35  # A look, a scrape and a turn of the rules: a page can be sent this long after its incident.
# Ranks go on for a moment after an error, and their launcher writes its last words after they have ended.
_RUNS_ON, _LAST_WORDS = 5, 30


class Evidence(NamedTuple):
    gzipped_bundle: bytes | None
    named: list[Named]


def evidence_of(job: WholeJob) -> Evidence:
    return Evidence(gzip.compress(encode_bundle(job.bundle), 6), named_by(job))


def save(db: Connection, incident: Incident, evidence: Evidence | None) -> Incident:
    if incident.outcome not in (Outcome.OPEN, Outcome.RECOVERED, Outcome.LOST_SIGHT) and _was_stopped(db, incident):
        incident = replace(incident, outcome=Outcome.STOPPED_BY_RESPONDER)
    row = asdict(incident) | {name: json.dumps(getattr(incident, name)) for name in _LISTS}
    cursor = db.execute(_SAVE, row | {"id": incident.id or None})
    number = incident.id or cursor.lastrowid or 0
    if evidence and evidence.gzipped_bundle:
        db.execute("INSERT OR REPLACE INTO bundles VALUES (?, ?)", (number, evidence.gzipped_bundle))
    if evidence:
        db.execute("DELETE FROM named WHERE incident = ?", (number,))
        rows = [(number, *each) for each in evidence.named]
        db.executemany("INSERT INTO named (incident, kind, name, node, is_hardware) VALUES (?, ?, ?, ?, ?)", rows)
    return replace(incident, id=number)


def save_if_open(db: Connection, incident: Incident, evidence: Evidence) -> bool:
    stored = by_id(db, incident.id)
    return stored is not None and stored.outcome is Outcome.OPEN and bool(save(db, incident, evidence))


def _was_stopped(db: Connection, incident: Incident) -> bool:
    taken = journal.of_incident(db, incident.id)
    return any(each.action in STOPPING_ACTIONS and each.result in (Result.STARTED, Result.DONE) for each in taken)


def newest(db: Connection, condition: str, parameters: Any, limit: int) -> list[Incident]:
    found = []
    for row in db.execute(f"SELECT * FROM incidents WHERE {condition} ORDER BY id DESC LIMIT {limit:d}", parameters):
        fields = dict(zip(_FIELDS, row, strict=True))
        try:
            found.append(msgspec.convert(fields | {name: json.loads(fields[name]) for name in _LISTS}, Incident))
        except (ValueError, TypeError, msgspec.ValidationError):
            raise DatabaseError(f"incident {fields['id']} is damaged") from None
    return found


def by_id(db: Connection, number: int) -> Incident | None:
    return next(iter(newest(db, "id = ?", (number,), 1)), None)


def latest(db: Connection, key: JobKey) -> Incident | None:
    return next(iter(newest(db, _OF_JOB, key, 1)), None)


def paged_at(db: Connection, key: JobKey, time: float, since: float | None = None) -> Incident | None:
    """`since` is when the stall began, if the link says. An incident that was over by then is an earlier one."""
    lasted = "idle_until >= ?" if since is not None else "(idle_until >= ? OR outcome = 'open')"
    values = *key, time, time - _PAGE_LAG if since is None else since
    return next(iter(newest(db, f"{_OF_JOB} AND began <= ? AND {lasted}", values, 1)), None)


def failed_at(db: Connection, key: JobKey, time: float) -> Incident | None:
    """`time` is that of a line in the job's log."""
    condition = f"{_OF_JOB} AND began <= ? AND idle_until >= ? AND outcome != 'recovered'"
    return next(iter(newest(db, condition, (*key, time + _RUNS_ON, time - _LAST_WORDS), 1)), None)


def read_all_tables(db: Connection) -> None:
    """It fails if one is damaged. An index would answer for a table that cannot be read."""
    for table, column in (("incidents", "exited_ranks"), ("actions", "reason"), ("named", "node")):
        db.execute(f"SELECT count({column} || '') FROM {table}").fetchone()
    db.execute("SELECT max(incident) FROM bundles").fetchone()


def open_jobs(db: Connection) -> list[JobKey]:
    rows = db.execute("SELECT training_namespace, training_job FROM incidents WHERE outcome = 'open'")
    return [JobKey(*row) for row in rows]


def gzipped_bundle(db: Connection, number: int) -> bytes | None:
    row = db.execute("SELECT gzipped FROM bundles WHERE incident = ?", (number,)).fetchone()
    return row[0] if row else None
