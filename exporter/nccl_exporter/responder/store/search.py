"""Chooses incidents, and adds them up."""

from sqlite3 import Connection
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from nccl_exporter.responder.records import Incident
from nccl_exporter.responder.store import incidents

_NAMES = "id IN (SELECT incident FROM named WHERE kind = '{0}' AND name = :{0})"
_CONDITIONS = {
    "since": "idle_until >= :since",
    "until": "began < :until",
    "namespace": "training_namespace = :namespace",
    "job": "instr(training_job, :job)",
    "cause": "cause = :cause",
    "outcome": "outcome = :outcome",
    "node": f"({_NAMES.format('node')} OR instr(suspect_nodes, json_quote(:node)))",
    "gpu": _NAMES.format("gpu"),
    "line": _NAMES.format("line"),
}


class Choice(Struct, frozen=True, kw_only=True):
    """What is left empty chooses all. An incident is in a period if any part of it is."""

    since: float = 0
    until: float = 0
    namespace: str = ""
    job: str = ""  # any part of its name
    cause: str = ""
    outcome: str = ""
    node: str = ""
    gpu: str = ""
    line: str = ""

    @property
    def condition(self) -> str:
        return " AND ".join(text for field, text in _CONDITIONS.items() if getattr(self, field)) or "1"


class Loss(NamedTuple):
    namespace: str
    cause: str
    incidents: int
    gpu_hours: float


class Offender(NamedTuple):
    name: str
    node: str  # of a GPU
    jobs: int
    incidents: int
    breakdowns: int
    last: float


def listed(db: Connection, choice: Choice, limit: int, before: int = 0) -> list[Incident]:
    condition = f"{choice.condition} AND id < :before" if before else choice.condition
    return incidents.newest(db, condition, asdict(choice) | {"before": before}, limit)


def losses(db: Connection, choice: Choice) -> list[Loss]:
    """The greatest first. Only the time inside the period counts."""
    end = "min(idle_until, :until)" if choice.until else "idle_until"
    query = f"""
        SELECT training_namespace, cause, count(*), total(idle_gpus * max({end} - max(began, :since), 0)) / 3600
        FROM incidents WHERE {choice.condition} GROUP BY +training_namespace, cause ORDER BY 4 DESC, 1, 2
    """
    return [Loss(*row) for row in db.execute(query, asdict(choice))]


def offenders(db: Connection, kind: str, choice: Choice, limit: int) -> list[Offender]:
    """Those named in the most different jobs first, since one job that keeps failing says little about its node."""
    query = f"""
        SELECT name, max(node), count(DISTINCT scheduler_job), count(*), sum(is_hardware), max(began)
        FROM incidents CROSS JOIN named ON incident = id AND kind = :kind WHERE {choice.condition}
        GROUP BY name ORDER BY 3 DESC, 4 DESC, 6 DESC LIMIT :limit
    """
    return [Offender(*row) for row in db.execute(query, asdict(choice) | {"kind": kind, "limit": limit})]
