"""`/evidence` and the bundle, both version 1. Fields may be added; none may be removed or change its meaning.

Times are Unix time by the node's own clock, which `inspect` corrects before it saves them. Nothing here holds an
environment, an argument or a value of the job's. `wire.py` turns these types into JSON and back.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from nccl_exporter.blame import JobEvidence, RankEvidence
from nccl_exporter.events.base import JobKey
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.probe import Frame, RankNumber, Seconds

EVIDENCE_VERSION = BUNDLE_VERSION = 1
BUNDLE_FORMAT = "nccl-exporter bundle"

Frames = Annotated[tuple[Frame, ...], Meta(max_length=128)]  # the innermost first


class SharedStack(Struct, frozen=True, kw_only=True, gc=False):
    ranks: tuple[RankNumber, ...]
    frames: Frames
    worker_frames: Frames = ()  # of the DataLoader worker that these ranks wait for
    thread_frames: Frames = ()  # of the thread of its own that each waits for


def shared_stacks(ranks: Iterable[RankEvidence]) -> list[SharedStack]:
    """Each different stack once."""
    alike = defaultdict(list)
    for rank in ranks:
        if rank.frames:
            alike[rank.frames, rank.worker_frames, rank.thread_frames].append(rank.rank)
    return [
        SharedStack(ranks=tuple(members), frames=own, worker_frames=of_worker, thread_frames=of_thread)
        for (own, of_worker, of_thread), members in alike.items()
    ]


class JobOnNode(Struct, frozen=True, kw_only=True):
    """A job's evidence on one node, with its name and what only a reader wants."""

    training_namespace: str
    training_job: str
    slurm_id: str = ""
    evidence: JobEvidence
    step: int | None = None
    last_step: int | None = None  # at which it will end
    step_seconds: float | None = None
    blindness: str = ""  # why this node would not see a hang, and what to do
    threshold: Seconds | None = None
    is_muted: bool = False
    bad_settings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        job = self.evidence
        if len({rank.rank for rank in job.ranks}) < len(job.ranks):
            raise ValueError("it holds a rank twice")
        if not 0 <= job.world_size < 2**24 or job.stray_waits or job.accusations or job.failure is not Cause.NONE:
            raise ValueError("its evidence is not a live job's")

    @property
    def key(self) -> JobKey:
        return JobKey(self.training_namespace, self.training_job)


class NodeEvidence(Struct, frozen=True, kw_only=True):
    schema_version: int
    version: str  # of the daemon
    node: str
    time: Seconds  # of the daemon's last look
    age: Seconds  # of that look, when it was served
    blind_spots: tuple[str, ...] = ()
    is_limited: bool = False  # it was asked with no credential, and so holds no stacks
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


def answers_to(wanted: str | None, key: JobKey, slurm_id: str) -> bool:
    return not wanted or wanted in (key.name, job_title(*key), slurm_id) or key.name == f"slurm-{wanted}"
