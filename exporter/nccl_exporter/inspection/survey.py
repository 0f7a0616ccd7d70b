"""All that some nodes answered, sorted into jobs."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from nccl_exporter.blame import Status
from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import Bundle, JobOnNode, NodeEvidence, UnseenNode, answers_to, job_title
from nccl_exporter.inspection.whole_job import WholeJob


def jobs_of(
    nodes: Sequence[NodeEvidence], unseen: Sequence[UnseenNode], time: float, wanted: str | None = None
) -> list[WholeJob]:
    """Those that answer best to the name, or else all; the stalled first."""
    held = [(node, job) for node in nodes for job in node.jobs if answers_to(wanted, job.key, job.slurm_id)]
    closest = min((_distance(job, wanted) for _, job in held), default=0)
    # A node may have two daemons, of which only the installed one knows the job's Slurm account.
    accounts = defaultdict(set)
    for _, job in held:
        if job.slurm_id and job.training_namespace:
            accounts[job.training_job, job.slurm_id].add(job.training_namespace)

    def key_of(job: JobOnNode) -> JobKey:
        known = accounts[job.training_job, job.slurm_id]
        return JobKey(min(known) if len(known) == 1 else job.training_namespace, job.training_job)

    keys = {key_of(job) for _, job in held if _distance(job, wanted) == closest}
    parts = defaultdict(list)
    for node, job in held:
        if (key := key_of(job)) in keys:
            # A bundle holds nothing of the node's other jobs.
            parts[key].append(replace(node, jobs=(replace(job, training_namespace=key.namespace),)))
    jobs = [
        WholeJob(Bundle(job=job_title(*key), time=time, nodes=tuple(own), unseen_nodes=tuple(unseen)))
        for key, own in parts.items()
    ]
    return sorted(jobs, key=lambda job: (list(Status).index(job.status), job.title))


def _distance(job: JobOnNode, wanted: str | None) -> int:
    """How poorly the job answers to the name. Its own word for its Slurm id counts least."""
    if wanted is None or wanted == job_title(*job.key):
        return 0
    return 1 if job.training_job in (wanted, f"slurm-{wanted}") else 2
