"""A snapshot as `/evidence` serves it."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from nccl_exporter import __version__
from nccl_exporter.events.schedulers import Allocation
from nccl_exporter.inspection.formats import EVIDENCE_VERSION, JobOnNode, NodeEvidence, answers_to
from nccl_exporter.live.snapshot import JobView, Snapshot
from nccl_exporter.outputs.summary import REMEDIES
from nccl_exporter.text import printable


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
            _job(job, shared)
            for job in snapshot.jobs
            if not job.only_quotes and answers_to(wanted, job.key, _slurm_id(job))
        ),
    )


def _shared_allocations(snapshot: Snapshot) -> dict[Allocation | None, Allocation]:
    """Those in which several jobs have live ranks, and each as it is then served."""
    held = ({rank.allocation for rank in job.ranks if not rank.exit} for job in snapshot.jobs)
    jobs_in = Counter(each for allocations in held for each in allocations if each)
    return {each: replace(each, is_shared=True) for each, jobs in jobs_in.items() if jobs > 1}


def _slurm_id(job: JobView) -> str:
    return job.slurm_id if job.slurm_id.isdecimal() and len(job.slurm_id) < 20 else ""


def _job(job: JobView, shared: Mapping[Allocation | None, Allocation]) -> JobOnNode:
    ranks = tuple(replace(rank, allocation=shared.get(rank.allocation, rank.allocation)) for rank in job.ranks)
    return JobOnNode(
        training_namespace=job.key.namespace,
        training_job=job.key.name,
        slurm_id=_slurm_id(job),
        evidence=replace(job.evidence, ranks=ranks, world_size=min(job.evidence.world_size, 2**24 - 1)),
        step=job.training.step,
        last_step=job.training.total,
        step_seconds=job.training.step_seconds,
        blindness=REMEDIES[job.blindness] if job.blindness else "",
        threshold=round(job.threshold, 1) if ranks else None,
        is_muted=not job.paging,
        bad_settings=job.bad_settings,
    )
