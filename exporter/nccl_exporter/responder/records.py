"""What the responder stores. Times are Unix time by its own clock."""

from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import job_title

FROM_PROMETHEUS = -1  # the certainty of an incident that was over before its nodes were asked


class Outcome(StrEnum):
    OPEN = "open"
    RECOVERED = "recovered"
    RESTARTED = "restarted"
    FAILED = "failed"
    CANCELLED = "cancelled"  # or preempted, or suspended
    ENDED = "ended"  # its ranks are gone, and nothing says why
    LOST_SIGHT = "lost_sight"
    STOPPED_BY_RESPONDER = "stopped_by_responder"


class Incident(Struct, frozen=True, kw_only=True):
    """Its fields are the columns of a table."""

    id: int = 0  # until it is stored
    training_namespace: str
    training_job: str
    scheduler_job: str  # the same through restarts, and different between jobs, whatever they call themselves
    began: float
    opened: float  # when it was first seen
    idle_until: float  # the last moment at which the GPUs are known to have been idle
    idle_gpus: int
    outcome: Outcome
    cause: str
    summary: str
    suspect_ranks: tuple[int, ...]
    suspect_nodes: tuple[str, ...]
    progress: str  # how far the job had got, where that is known
    certainty: int  # of the verdict; a surer one replaces it
    exited_ranks: int

    @property
    def key(self) -> JobKey:
        return JobKey(self.training_namespace, self.training_job)

    @property
    def title(self) -> str:
        return job_title(*self.key)

    @property
    def idle_seconds(self) -> float:
        return max(self.idle_until - self.began, 0)

    @property
    def idle_gpu_hours(self) -> float:
        return self.idle_gpus * self.idle_seconds / 3600


class Named(NamedTuple):
    """Something that an incident's verdict points at."""

    kind: Literal["node", "gpu", "line", "lost_node"]  # A node that is lost may only have lost its exporter.
    name: str
    node: str = ""  # of a GPU
    is_hardware: bool = False  # it reported a breakdown


class Action(StrEnum):
    """In the order in which they are taken. A node is taken out first, so that the job does not return to it."""

    EVENT = "event"
    CONDITION = "condition"
    DRAIN = "drain"
    DELETE_POD = "delete-pod"
    REQUEUE = "requeue"
    CANCEL = "cancel"


NODE_ACTIONS = frozenset({Action.CONDITION, Action.DRAIN})
STOPPING_ACTIONS = frozenset({Action.DELETE_POD, Action.REQUEUE, Action.CANCEL})


class Result(StrEnum):
    REFUSED = "refused"
    DRY_RUN = "dry_run"
    STARTED = "started"
    DONE = "done"
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # the responder stopped before it knew


class ActionRecord(Struct, frozen=True, kw_only=True):
    time: float
    action: Action
    target: str
    result: Result
    reason: str
