"""One rank differs from all the others. Each sign here proves little, so every rank must be in sight."""

from nccl_exporter.blame.evidence import Assumption, JobEvidence, Sign
from nccl_exporter.blame.halted import Awaited, halted_ranks
from nccl_exporter.blame.suspicion import Suspicion


def gpu_not_started(job: JobEvidence) -> Suspicion | None:
    """The one rank whose GPU has started nothing."""
    # A victim that waits inside a CUDA graph has started nothing either, so two such ranks tell nothing.
    odd = job.all_but_one(Sign.STARTED)
    if not odd or Sign.UNSTARTED not in odd.signs:
        return None
    return Suspicion(suspects=(odd.rank,), assumption=None if job.size_is_sure else Assumption.EVERY_RANK)


def computing(job: JobEvidence) -> Suspicion | None:
    """The one rank that the others wait for, and whose GPU works with nothing pending."""
    odd = job.all_but_one(Sign.WAITING)
    if not odd or not odd.shows(Sign.COMPUTING):
        return None
    awaited = Awaited(wait for rank in job.ranks for wait in rank.waits)
    is_awaited = awaited.includes(odd) or odd.rank in awaited.batch_peers
    return Suspicion(suspects=(odd.rank,)) if is_awaited else None


def alone_halted(job: JobEvidence) -> Suspicion | None:
    """The one halted rank, where others wait in something that is not recorded. Otherwise it is a bystander."""
    odd = job.all_but_one(Sign.WAITING, Sign.SPINNING)
    if not odd or odd not in halted_ranks(job):
        return None
    # One rank that spins may be the culprit itself: its kernel may hang, or it may evaluate.
    spinning = sum(Sign.SPINNING in rank.signs for rank in job.ranks)
    may_be_awaited = spinning > 1 if spinning else any(rank.waits_unseen for rank in job.ranks)
    return Suspicion(suspects=(odd.rank,)) if may_be_awaited else None


def late_start(job: JobEvidence) -> Suspicion | None:
    """The one rank that has yet to join the job, while others wait to begin."""
    # Once all the others have begun, a rank that has not may be a spare that nobody needs.
    odd = job.all_but_one(Sign.WAITING, Sign.CONNECTING)
    is_late = odd and Sign.LATE in odd.signs and any(Sign.CONNECTING in rank.signs for rank in job.ranks)
    return Suspicion(suspects=(odd.rank,)) if odd and is_late else None
