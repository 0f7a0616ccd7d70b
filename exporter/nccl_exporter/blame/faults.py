"""Ranks that failed by themselves: out of memory, an exception, a crash."""

from nccl_exporter.blame.evidence import JobEvidence, Sign
from nccl_exporter.blame.verdict import Reason, Verdict
from nccl_exporter.events.logs import Cause

# One bug, or one kill of the whole job, strikes every rank alike. The other causes may belong to a few devices.
_CONTAGIOUS = (Cause.APPLICATION_ERROR, Cause.PROCESS_KILLED)
_SMALLEST_NODE = 4


def own_fault(job: JobEvidence) -> Verdict | None:
    named = [rank.rank for rank in job.ranks if Sign.AT_FAULT in rank.signs]
    if job.failure is not Cause.GPU_FAULT and len(named) > (1 if job.failure in _CONTAGIOUS else 2):
        # The ranks out of sight have very likely failed the same way.
        is_all_in_sight = len(named) >= max(_SMALLEST_NODE, len(job.ranks))
        if is_all_in_sight or 2 * len(named) > job.world_size:
            return None
    return Verdict(reason=Reason.OWN_FAULT, suspects=tuple(named)) if named else None
