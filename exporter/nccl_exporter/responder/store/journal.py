"""Every action and refusal, and the budgets, which are counted from them and so outlast a restart."""

from collections import Counter
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from nccl_exporter.responder.records import Action, ActionRecord, Incident, Result

BUDGET_SECONDS = 3600
_FIELDS = ActionRecord.__struct_fields__


class Budget(NamedTuple):
    """How many incidents may be acted on in any hour."""

    job: int
    cluster: int


class Claim(NamedTuple):
    row: int = 0
    refusal: str = ""


def claim(db: Connection, incident: Incident, record: ActionRecord, once: str, budget: Budget) -> Claim:
    """An action is taken only after its claim is on disk, so a crash can lose one but never repeat it."""
    if db.execute("SELECT 1 FROM actions WHERE once = ?", (once,)).fetchone():
        return Claim(refusal="it has been tried already")
    spent = acted_on(db, record.time, is_dry_run=record.result is Result.DRY_RUN)
    if incident.id not in spent:
        if len(spent) >= budget.cluster:
            return Claim(refusal=f"the cluster's budget of {budget.cluster} an hour is spent")
        if Counter(spent.values())[incident.scheduler_job] >= budget.job:
            return Claim(refusal=f"this job's budget of {budget.job} an hour is spent")
    return Claim(row=_insert(db, incident.id, record, once))


def acted_on(db: Connection, now: float, *, is_dry_run: bool = False) -> dict[int, str]:
    """The last hour's incidents, each with its `scheduler_job`. A dry run has budgets of its own."""
    query = """
        SELECT incident, scheduler_job FROM actions JOIN incidents ON incidents.id = incident
        WHERE once IS NOT NULL AND time > ? AND (result = ?) = ?
    """
    return dict(db.execute(query, (now - BUDGET_SECONDS, Result.DRY_RUN, is_dry_run)))


def settle(db: Connection, row: int, result: Result, reason: str) -> None:
    db.execute("UPDATE actions SET result = ?, reason = ? WHERE id = ?", (result, reason, row))


def withdraw(db: Connection, row: int) -> None:
    db.execute("DELETE FROM actions WHERE id = ?", (row,))


def refuse(db: Connection, incident: int, record: ActionRecord) -> bool:
    """Returns whether it is news."""
    query = "SELECT 1 FROM actions WHERE incident = ? AND action = ? AND target = ? AND reason = ?"
    is_known = db.execute(query, (incident, record.action, record.target, record.reason)).fetchone()
    return not is_known and bool(_insert(db, incident, record, None))


def mark_interrupted(db: Connection, started: float) -> None:
    """Those that an earlier process began."""
    query = "UPDATE actions SET result = ? WHERE once IS NOT NULL AND time < ? AND result = ?"
    db.execute(query, (Result.INTERRUPTED, started, Result.STARTED))


def tried(db: Connection, incident: int, *, is_dry_run: bool) -> set[Action]:
    others = (Result.REFUSED,) if is_dry_run else (Result.REFUSED, Result.DRY_RUN)
    return {each.action for each in of_incident(db, incident) if each.result not in others}


def of_incident(db: Connection, incident: int) -> list[ActionRecord]:
    rows = db.execute(f"SELECT {', '.join(_FIELDS)} FROM actions WHERE incident = ? ORDER BY id", (incident,))
    return [msgspec.convert(dict(zip(_FIELDS, row, strict=True)), ActionRecord) for row in rows]


def _insert(db: Connection, incident: int, record: ActionRecord, once: str | None) -> int:
    query = f"INSERT INTO actions (incident, {', '.join(_FIELDS)}, once) VALUES (?, ?, ?, ?, ?, ?, ?)"
    return db.execute(query, (incident, *msgspec.structs.astuple(record), once)).lastrowid or 0
