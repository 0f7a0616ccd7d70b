"""What ranks say of each other, and what their silence says. None of it is seen at first hand."""

from collections import Counter

from nccl_exporter.blame.evidence import Assumption, Charge, JobEvidence, RankEvidence, Sign
from nccl_exporter.blame.suspicion import Suspicion


def _charged(job: JobEvidence, charge: Charge) -> Counter[int]:
    """How many ranks bring the charge against each."""
    return Counter(accusation.against for accusation in set(job.accusations) if accusation.charge is charge)


def outvoted(job: JobEvidence) -> Suspicion | None:
    """The one rank that several others say differs. Each names the first that differs from itself."""
    named_twice = [rank for rank, votes in _charged(job, Charge.DIFFERS).items() if votes > 1]
    return Suspicion(suspects=tuple(named_twice)) if len(named_twice) == 1 else None


def accused_of_lateness(job: JobEvidence) -> Suspicion | None:
    accused = _charged(job, Charge.LATE).keys() - {rank.rank for rank in job.ranks if Sign.WAITING in rank.signs}
    return Suspicion(suspects=tuple(accused), assumption=job.assumption) if accused else None


def accused_of_not_starting(job: JobEvidence) -> Suspicion | None:
    """The one rank that others could not connect to. If it failed to connect too, it only passed the failure on."""
    accused = _charged(job, Charge.NO_START).keys()
    is_clear = len(accused) == 1 and not any(Sign.AT_FAULT in rank.signs and rank.rank in accused for rank in job.ranks)
    return Suspicion(suspects=tuple(accused)) if is_clear else None


def behind(job: JobEvidence) -> Suspicion | None:
    """The ranks that logged that they were idle, short of a collective that others wait in."""
    earliest: dict[str, int] = {}
    for wait in (*(wait for rank in job.ranks for wait in rank.waits), *job.stray_waits):
        if wait.group is not None and wait.seq is not None:
            earliest[wait.group] = min(wait.seq, earliest.get(wait.group, wait.seq))

    def is_behind(rank: RankEvidence) -> bool:
        positions = (rank.positions or {}).items()
        return any((at.enqueued or at.completed or 0) < earliest.get(group, 0) for group, at in positions)

    return _if_few(job, [rank.rank for rank in job.ranks if rank.shows(Sign.ANSWERED) and is_behind(rank)])


def finished(job: JobEvidence) -> Suspicion | None:
    return _if_few(job, [rank.rank for rank in job.ranks if rank.shows(Sign.FINISHED)])


def silent(job: JobEvidence) -> Suspicion | None:
    return _if_few(job, [rank.rank for rank in job.ranks if rank.shows(Sign.SILENT)], Assumption.WHOLE_OUTPUT)


def _if_few(job: JobEvidence, named: list[int], assumption: Assumption | None = None) -> Suspicion | None:
    # When many ranks look like this, most were waiting elsewhere, or were stopped before they could say so.
    is_few = 0 < len(named) <= max(1, job.waiting // 3)
    return Suspicion(suspects=tuple(named), assumption=assumption) if is_few else None
