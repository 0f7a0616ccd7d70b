"""One rank differs from all the others. Each sign here proves little, so every rank must be in sight."""

from nccl_exporter.blame.evidence import JobEvidence, Sign
from nccl_exporter.blame.halted import Awaited, halted_ranks
from nccl_exporter.blame.verdict import Reason, Verdict


def gpu_not_started(job: JobEvidence) -> Verdict | None:
    """A victim that waits inside a CUDA graph has started nothing either, so two such ranks tell nothing."""
    odd = job.all_but_one(Sign.STARTED)
    return Verdict(reason=Reason.GPU_NOT_STARTED, suspects=(odd.rank,)) if odd and Sign.UNSTARTED in odd.signs else None


def computing(job: JobEvidence) -> Verdict | None:
    odd = job.all_but_one(Sign.WAITING)
    if not odd or not odd.shows(Sign.COMPUTING):
        return None
    awaited = Awaited(wait for rank in job.ranks for wait in rank.waits)
    is_awaited = awaited.includes(odd) or odd.rank in awaited.batch_peers
    return Verdict(reason=Reason.COMPUTING, suspects=(odd.rank,)) if is_awaited else None


def alone_halted(job: JobEvidence) -> Verdict | None:
    """Where every wait is visible and none is for this rank, it is a bystander."""
    odd = job.all_but_one(Sign.WAITING, Sign.SPINNING)
    if not odd or odd not in halted_ranks(job):
        return None
    # One rank that spins may be the culprit itself: its kernel may hang, or it may evaluate.
    spinning = sum(Sign.SPINNING in rank.signs for rank in job.ranks)
    may_be_awaited = spinning > 1 if spinning else any(rank.waits_unseen for rank in job.ranks)
    return Verdict(reason=Reason.ALONE_HALTED, suspects=(odd.rank,)) if may_be_awaited else None


def late_start(job: JobEvidence) -> Verdict | None:
    """Once all the others have begun, a rank that has not may be a spare that nobody needs."""
    odd = job.all_but_one(Sign.WAITING, Sign.CONNECTING)
    is_late = odd and Sign.LATE in odd.signs and any(Sign.CONNECTING in rank.signs for rank in job.ranks)
    return Verdict(reason=Reason.LATE_START, suspects=(odd.rank,)) if odd and is_late else None
