"""Whether a look is good enough to act on. Each function raises Refused, with the reason."""

from nccl_exporter.blame import Kind
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.responder.job_poller import Look

_MAY_FINISH = {
    RankState.BUSY: "a rank is busy, and may be writing a checkpoint or evaluating",
    RankState.STARTING: "a rank is still starting",
    RankState.RUNNING: "a rank still makes progress",
}


def check_sight(job: WholeJob, look: Look) -> None:
    if not look.is_paging:
        raise Refused("our own Prometheus is not paging for this stall")
    if job.evidence.mixes_worlds:
        raise Refused("several launches share this job's name")
    if job.evidence.unseen or not job.evidence.size_is_sure or job.states[RankState.UNKNOWN]:
        raise Refused("not every rank is in sight")


def check_job(job: WholeJob) -> None:
    for rank in job.ranks.values():
        # A GPU that has broken down can still look as if it were at work.
        has_broken_gpu = job.verdict.kind is Kind.HARDWARE and rank.rank in job.verdict.suspects
        if rank.state in _MAY_FINISH and not (has_broken_gpu and rank.state is RankState.BUSY):
            raise Refused(_MAY_FINISH[rank.state])
    if job.is_limited:
        raise Refused("the responder lacks the daemons' token, and so cannot tell the ranks' Slurm job or pods")
    held = [each for rank in job.ranks.values() if (each := rank.allocation)]
    if len(held) < len(job.ranks):
        raise Refused("the daemons do not know every rank's Slurm job or pod")
    if len({(each.slurm_job, each.workload) for each in held}) > 1:
        raise Refused("its ranks belong to several of the scheduler's jobs")
    if any(each.is_shared for each in held):
        raise Refused("other jobs run in its allocation or its pods, or may")


def check_node(job: WholeJob) -> None:
    if not job.verdict.broken_node:
        raise Refused("no node's hardware is shown to be at fault")
