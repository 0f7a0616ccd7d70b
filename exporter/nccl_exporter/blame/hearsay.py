"""What ranks say of each other, and what their silence says. None of it is seen at first hand."""

from collections import Counter

from nccl_exporter.blame.evidence import Charge, JobEvidence, RankEvidence, Sign
from nccl_exporter.blame.verdict import Reason, Verdict


def _charged(job: JobEvidence, charge: Charge) -> Counter[int]:
    """How many ranks bring the charge against each."""
    return Counter(accusation.against for accusation in set(job.accusations) if accusation.charge is charge)


def outvoted(job: JobEvidence) -> Verdict | None:
    """Each rank names the first that differs from itself, so the odd one is named by all the others."""
    named_twice = [rank for rank, votes in _charged(job, Charge.DIFFERS).items() if votes > 1]
    return Verdict(reason=Reason.OUTVOTED, suspects=tuple(named_twice)) if len(named_twice) == 1 else None


def accused_of_lateness(job: JobEvidence) -> Verdict | None:
    accused = _charged(job, Charge.LATE).keys() - {rank.rank for rank in job.ranks if Sign.WAITING in rank.signs}
    return Verdict(reason=Reason.ACCUSED, suspects=tuple(accused)) if accused else None


def accused_of_not_starting(job: JobEvidence) -> Verdict | None:
    """A rank that failed to connect as well was only passing the failure on."""
    accused = _charged(job, Charge.NO_START).keys()
    is_clear = len(accused) == 1 and not any(Sign.AT_FAULT in rank.signs and rank.rank in accused for rank in job.ranks)
    return Verdict(reason=Reason.ACCUSED, suspects=tuple(accused)) if is_clear else None


def did_not_wait(job: JobEvidence) -> Verdict | None:
    """When many ranks look like this, most were waiting elsewhere, or were stopped before they could say so."""
    earliest: dict[str, int] = {}
    for wait in (*(wait for rank in job.ranks for wait in rank.waits), *job.stray_waits):
        if wait.group is not None and wait.seq is not None:
            earliest[wait.group] = min(wait.seq, earliest.get(wait.group, wait.seq))

    def is_behind(rank: RankEvidence) -> bool:
        positions = (rank.positions or {}).items()
        return any((at.enqueued or at.completed or 0) < earliest.get(group, 0) for group, at in positions)

    few = max(1, job.waiting // 3)
    for reason, sign in (
        (Reason.BEHIND, Sign.ANSWERED),
        (Reason.FINISHED, Sign.FINISHED),
        (Reason.SILENT, Sign.SILENT),
    ):
        named = [rank.rank for rank in job.ranks if rank.shows(sign) and (sign is not Sign.ANSWERED or is_behind(rank))]
        if 0 < len(named) <= few:
            return Verdict(reason=reason, suspects=tuple(named))
    return None
