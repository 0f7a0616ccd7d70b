"""Chooses incidents, and adds them up."""

from sqlite3 import Connection
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from nccl_exporter.responder.records import Incident
from nccl_exporter.responder.store import incidents

NO_NAMESPACE = "(none)"
_NAMES = "id IN (SELECT incident FROM named WHERE kind = '{}' AND name = :{})"
_CONDITIONS = {
    "since": "idle_until >= :since",
    "until": "began < :until",
    "namespace": f"training_namespace = replace(:namespace, '{NO_NAMESPACE}', '')",
    "job": "(instr(training_job, :job) OR instr(:job, '/') AND instr(training_namespace || '/' || training_job, :job))",
    "cause": "cause = :cause",
    "outcome": "outcome = :outcome",
    "node": f"({_NAMES.format('node', 'node')} OR instr(suspect_nodes, json_quote(:node)))",
    "against": _NAMES.format("node", "against"),
    "lost_node": _NAMES.format("lost_node", "lost_node"),
    "gpu": _NAMES.format("gpu", "gpu"),
    "line": _NAMES.format("line", "line"),
    "result": "id IN (SELECT incident FROM actions WHERE result = :result)",
}


class Choice(Struct, frozen=True, kw_only=True):
    """What is left empty chooses all. An incident is in a period if any part of it is."""

    since: float = 0
    until: float = 0
    namespace: str = ""
    job: str = ""  # any part of its name, or of `namespace/name`
    cause: str = ""
    outcome: str = ""
    node: str = ""  # it held a suspect, whoever's fault that was
    against: str = ""  # a node against which the incident counts
    lost_node: str = ""
    result: str = ""  # of any of its actions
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
    whole_gpu_hours: float  # with their time outside the period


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
        SELECT training_namespace, cause, count(*), total(idle_gpus * max({end} - max(began, :since), 0)) / 3600,
            total(idle_gpus * max(idle_until - began, 0)) / 3600
        FROM incidents WHERE {choice.condition} GROUP BY +training_namespace, cause ORDER BY 4 DESC, 1, 2
    """
    return [Loss(*row) for row in db.execute(query, asdict(choice))]


def offenders(db: Connection, kind: str, choice: Choice, limit: int, *, by_jobs: bool = False) -> list[Offender]:
    """Those named most often first, or else those named in the most different jobs."""
    query = f"""
        SELECT name, max(node), count(DISTINCT scheduler_job), count(*), sum(is_hardware), max(began)
        FROM incidents CROSS JOIN named ON incident = id AND kind = :kind WHERE {choice.condition}
        GROUP BY name ORDER BY {"3 DESC, 4 DESC" if by_jobs else "4 DESC, 3 DESC"}, 6 DESC LIMIT :limit
    """
    return [Offender(*row) for row in db.execute(query, asdict(choice) | {"kind": kind, "limit": limit})]
