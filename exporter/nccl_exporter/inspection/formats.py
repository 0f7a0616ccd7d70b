"""`/evidence` and the bundle, both version 1. Fields may be added; none may be removed or change its meaning.

Times are Unix time by the node's own clock, which `inspect` corrects before it saves them. Nothing here holds an
environment, an argument or a value of the job's.
"""

from typing import Annotated

from msgspec import Meta, Struct

from nccl_exporter.blame import JobEvidence
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.probe import Frame, RankNumber, Seconds
from nccl_exporter.events.ranks import RankState
from nccl_exporter.events.schedulers import Allocation

EVIDENCE_VERSION = BUNDLE_VERSION = 1
BUNDLE_FORMAT = "nccl-exporter bundle"

Frames = Annotated[tuple[Frame, ...], Meta(max_length=128)]  # the innermost first


class RankDetail(Struct, frozen=True, kw_only=True, gc=False):
    """What a person wants to know of a rank, beyond what `judge` needs."""

    rank: RankNumber
    state: RankState
    started: Seconds
    pid: int | None = None
    pod: str = ""
    last_progress: Seconds | None = None
    line: str = ""  # of its stack, the one to look at first
    communication_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    allocation: Allocation | None = None
    hides_starts: bool = False  # timing would not tell whether its GPU has started an operation


class SharedStack(Struct, frozen=True, kw_only=True, gc=False):
    ranks: tuple[RankNumber, ...]
    frames: Frames
    worker_frames: Frames = ()  # of the DataLoader worker that these ranks wait for


class LoggedFailure(Struct, frozen=True, kw_only=True):
    """What `judge` made of this node's logs."""

    cause: Cause
    at: Seconds | None = None
    suspects: tuple[RankNumber, ...] = ()


class JobOnNode(Struct, frozen=True, kw_only=True):
    training_namespace: str
    training_job: str
    slurm_id: str = ""
    evidence: JobEvidence
    ranks: tuple[RankDetail, ...] = ()  # in the order of the evidence's
    stacks: tuple[SharedStack, ...] = ()
    step: int | None = None
    last_step: int | None = None  # at which it will end
    step_seconds: float | None = None
    stepped_at: Seconds | None = None
    failure: LoggedFailure | None = None
    blindness: str = ""  # why this node would not see a hang, and what to do

    def __post_init__(self) -> None:
        numbers = [rank.rank for rank in self.ranks]
        if numbers != [rank.rank for rank in self.evidence.ranks] or len(set(numbers)) < len(numbers):
            raise ValueError("its ranks are not those of its evidence")
        if not set(numbers).issuperset(rank for stack in self.stacks for rank in stack.ranks):
            raise ValueError("it has a stack of a rank that it does not hold")
        if not 0 <= self.evidence.world_size < 2**24 or self.evidence.stray_waits or self.evidence.accusations:
            raise ValueError("its evidence is not a live job's")

    @property
    def title(self) -> str:
        return job_title(self.training_namespace, self.training_job)

    def answers_to(self, name: str) -> bool:
        return answers_to(name, self.training_namespace, self.training_job, self.slurm_id)


class NodeEvidence(Struct, frozen=True, kw_only=True):
    schema_version: int
    version: str  # of the daemon
    node: str
    time: Seconds  # of the daemon's last look
    age: Seconds  # of that look, when it was served
    blind_spots: tuple[str, ...] = ()
    jobs: tuple[JobOnNode, ...]


class UnseenNode(Struct, frozen=True):
    node: str
    reason: str


class Bundle(Struct, frozen=True, kw_only=True):
    """One job, as its nodes answered. It holds no verdict: whoever opens it judges again."""

    format: str = BUNDLE_FORMAT
    schema_version: int = BUNDLE_VERSION
    job: str
    time: Annotated[float, Meta(ge=0, le=1e11)]
    nodes: tuple[NodeEvidence, ...]
    unseen_nodes: tuple[UnseenNode, ...] = ()


class Versioned(Struct):
    """All that can be read of a document of any version."""

    schema_version: int


def job_title(namespace: str, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def answers_to(wanted: str, namespace: str, name: str, slurm_id: str) -> bool:
    return wanted in (name, job_title(namespace, name), slurm_id) or name == f"slurm-{wanted}"
