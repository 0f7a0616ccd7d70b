"""Verdicts that were reached elsewhere, on other evidence: when one may be repeated, and which of two stands."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from nccl_exporter.blame.evidence import JobEvidence, RankEvidence, Sign
from nccl_exporter.events.logs import Cause

OF_WAITING = (Cause.COLLECTIVE_TIMEOUT, Cause.COLLECTIVE_MISMATCH, Cause.WATCHDOG_HANG)
# Faults that a rank does not get from waiting, or from the end of its peers.
_OF_WORK = (Cause.CUDA_OOM, Cause.HOST_OOM, Cause.GPU_FAULT)


class NodesWord(NamedTuple):
    """What `judge` made of one node's logs."""

    node: str
    cause: Cause
    at: float
    suspects: tuple[int, ...]


def evidence_of_failure(job: JobEvidence, words: Sequence[NodesWord], *, all_nodes_answered: bool) -> JobEvidence:
    """`words` has the first failure first. That node's word stands if no other node names ranks."""
    naming = [word for word in words if word.suspects]
    if not naming or naming != list(words[:1]) or not all_nodes_answered or (job.ranks and job.unseen):
        return JobEvidence()
    [word] = naming
    ends = (rank.exit for rank in job.ranks if rank.node != word.node)
    if any(end and end.code != 0 and end.at < word.at for end in ends):
        return JobEvidence()  # A rank elsewhere died earlier, and left no word.
    return JobEvidence(
        ranks=tuple(RankEvidence(rank=rank, signs=frozenset({Sign.AT_FAULT})) for rank in word.suspects),
        world_size=job.world_size,
        size_is_sure=job.world_size > 0,
        mixes_worlds=job.mixes_worlds,
        failure=word.cause,
    )


class Stands(Enum):
    THE_STALL = auto()
    THE_FAILURE = auto()
    THE_FAILURE_WITH_NO_SUSPECT = auto()


def stall_or_later_failure(held_up_by: Sequence[int], was_busy: bool, cause: Cause, failed: Sequence[int]) -> Stands:
    """A stall can end by itself, and the job then fail for another reason."""
    if cause in OF_WAITING or not failed:
        return Stands.THE_STALL
    if failed == held_up_by or cause in _OF_WORK:
        return Stands.THE_FAILURE
    # The log blames another rank for how the job ended. That settles nothing if the suspect was only busy.
    return Stands.THE_FAILURE_WITH_NO_SUSPECT if was_busy else Stands.THE_STALL
