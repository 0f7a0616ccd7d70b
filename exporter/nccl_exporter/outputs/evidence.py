"""A snapshot as `/evidence` serves it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec.structs import replace

from nccl_exporter import __version__, limits
from nccl_exporter.blame import JobEvidence
from nccl_exporter.events.probe import Frame
from nccl_exporter.events.schedulers import Allocation
from nccl_exporter.inspection.formats import (
    EVIDENCE_VERSION,
    JobOnNode,
    LoggedFailure,
    NodeEvidence,
    RankDetail,
    SharedStack,
    answers_to,
)
from nccl_exporter.live.evidence import evidence_of
from nccl_exporter.live.snapshot import JobView, Snapshot
from nccl_exporter.outputs.summary import REMEDIES
from nccl_exporter.text import printable

_PATH_CHARS, _FRAMES = 200, 128


def node_evidence(snapshot: Snapshot, now: float, wanted: str | None = None) -> NodeEvidence:
    """`now` is monotonic."""
    shared = _shared_allocations(snapshot)
    return NodeEvidence(
        schema_version=EVIDENCE_VERSION,
        version=__version__,
        node=printable(snapshot.node),
        time=round(snapshot.at.wall, 2),
        age=round(max(now - snapshot.at.mono, 0), 2),
        # A collector's detail can name another tenant's files, and a bundle is made to be passed on.
        blind_spots=tuple(
            f"the {each.name} collector is down" for each in snapshot.health.collectors if each.expected and not each.up
        ),
        jobs=tuple(
            _job(job, snapshot, shared)
            for job in snapshot.jobs
            if not job.only_quotes and (not wanted or answers_to(wanted, *job.key, _slurm_id(job)))
        ),
    )


def _shared_allocations(snapshot: Snapshot) -> dict[Allocation | None, Allocation]:
    """Those in which several jobs have live ranks, and each as it is then served."""
    held = ({rank.allocation for rank in job.ranks if rank.ended is None} for job in snapshot.jobs)
    jobs_in = Counter(each for allocations in held for each in allocations if each)
    return {each: replace(each, is_shared=True) for each, jobs in jobs_in.items() if jobs > 1}


def _slurm_id(job: JobView) -> str:
    return job.slurm_id if job.slurm_id.isdecimal() and len(job.slurm_id) < 20 else ""


def _at_work(job: JobView, snapshot: Snapshot) -> JobEvidence:
    """Of ranks with no signs. The breakdowns are only for a reader, so no time is given to match them with."""
    evidence = evidence_of(job.ranks, snapshot.node, min(job.world_size or 0, 2**24 - 1), job.mixes_worlds)
    return replace(
        evidence,
        ranks=tuple(replace(rank, quiet_since=None) for rank in evidence.ranks),
        breakdowns={snapshot.node: snapshot.breakdowns} if snapshot.breakdowns else {},
    )


def _job(job: JobView, snapshot: Snapshot, shared: Mapping[Allocation | None, Allocation]) -> JobOnNode:
    log = job.log
    return JobOnNode(
        training_namespace=job.key.namespace,
        training_job=job.key.name,
        slurm_id=_slurm_id(job),
        evidence=job.evidence or _at_work(job, snapshot),
        ranks=tuple(
            RankDetail(
                rank=rank.rank,
                state=rank.state,
                started=rank.started,
                pid=rank.pid,
                pod=rank.pod,
                last_progress=rank.last_progress and max(rank.last_progress, 0),
                line=rank.frame,
                communication_share=rank.communication_share,
                allocation=shared.get(rank.allocation, rank.allocation),
                hides_starts=rank.hides_starts,
            )
            for rank in job.ranks
        ),
        stacks=tuple(islice(_stacks(job), limits.STACKS_PER_JOB)),
        step=job.training.step,
        last_step=job.training.total,
        step_seconds=job.training.step_seconds,
        stepped_at=job.stepped_at and max(round(job.stepped_at, 2), 0),
        failure=LoggedFailure(cause=log.cause, at=log.failed_at, suspects=log.suspects) if log.cause else None,
        blindness=REMEDIES[job.blindness] if job.blindness else "",
    )


def _stacks(job: JobView) -> Iterator[SharedStack]:
    alike = defaultdict(list)
    for rank in job.ranks:
        if rank.frames:
            alike[rank.frames, rank.worker_frames].append(rank.rank)
    for (frames, worker_frames), ranks in alike.items():
        yield SharedStack(ranks=tuple(ranks), frames=_shortened(frames), worker_frames=_shortened(worker_frames))


def _shortened(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(
        Frame(printable(frame.file[-_PATH_CHARS:]), printable(frame.function, 100), frame.line)
        for frame in frames[:_FRAMES]
    )
