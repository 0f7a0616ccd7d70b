"""A snapshot as `/evidence` serves it."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Raw
from msgspec.structs import replace

from nccl_exporter import __version__
from nccl_exporter.blame import Status
from nccl_exporter.events.base import JobKey
from nccl_exporter.events.schedulers import Allocation
from nccl_exporter.inspection.formats import EVIDENCE_VERSION, JobOnNode, NodeEvidence, answers_to
from nccl_exporter.inspection.wire import encode_job, encode_node
from nccl_exporter.live.snapshot import JobView, Snapshot
from nccl_exporter.outputs.summary import REMEDIES
from nccl_exporter.text import printable


class Evidence:
    """Each job is encoded once, however often and under whichever name it is asked for."""

    def __init__(self, snapshot: Snapshot, *, is_limited: bool = False) -> None:
        """A limited one is for a client with no credential. Its snapshot must already be without code."""
        self._snapshot, self._is_limited = snapshot, is_limited
        self._shared = _shared_allocations(snapshot)
        self._encoded: dict[JobKey, Raw] = {}

    def encode(self, now: float, wanted: str | None = None) -> bytes:
        """`now` is monotonic."""
        snapshot = self._snapshot
        down = (each.name for each in snapshot.health.collectors if each.expected and not each.up)
        node = NodeEvidence(
            schema_version=EVIDENCE_VERSION,
            version=__version__,
            node=printable(snapshot.node),
            time=round(snapshot.at.wall, 2),
            age=round(max(now - snapshot.at.mono, 0), 2),
            # A collector's detail can name another tenant's files, and a bundle is made to be passed on.
            blind_spots=tuple(f"the {name} collector is down" for name in down),
            is_limited=self._is_limited,
            jobs=(),
        )
        jobs = (job for job in snapshot.jobs if not job.only_quotes and answers_to(wanted, job.key, _slurm_id(job)))
        return encode_node(node, map(self._encode_job, jobs))

    def _encode_job(self, view: JobView) -> Raw:
        if view.key not in self._encoded:
            job = _job(view, self._shared)
            self._encoded[view.key] = encode_job(_limited(job) if self._is_limited else job)
        return self._encoded[view.key]


def _shared_allocations(snapshot: Snapshot) -> dict[Allocation | None, Allocation]:
    """Those in which several jobs have live ranks, and each as it is then served."""
    held = [{each for rank in job.ranks if not rank.exit and (each := rank.allocation)} for job in snapshot.jobs]
    jobs_in = Counter(place for allocations in held for place in {each.place for each in allocations})
    return {each: replace(each, is_shared=True) for each in set().union(*held) if jobs_in[each.place] > 1}


def _slurm_id(job: JobView) -> str:
    return job.slurm_id if job.slurm_id.isdecimal() and len(job.slurm_id) < 20 else ""


def _job(job: JobView, shared: Mapping[Allocation | None, Allocation]) -> JobOnNode:
    # Profiles are most of the evidence, and say nothing of a job that stands still.
    unwanted = {} if job.verdict.status is Status.RUNNING else {"pace": None}
    ranks = tuple(
        replace(each, allocation=shared.get(each.allocation, each.allocation), **unwanted) for each in job.ranks
    )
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


def _limited(job: JobOnNode) -> JobOnNode:
    """No metric shows these."""
    ranks = tuple(replace(rank, pid=None, allocation=None) for rank in job.evidence.ranks)
    return replace(job, evidence=replace(job.evidence, ranks=ranks), bad_settings=())
