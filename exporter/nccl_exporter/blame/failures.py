"""Ranks that failed by themselves, and the root among the failures of a job's nodes. See also rules/failures.py."""

from msgspec.structs import replace

from nccl_exporter.blame import causes
from nccl_exporter.blame.evidence import JobEvidence, LoggedFailure, Sign
from nccl_exporter.blame.suspicion import Suspicion
from nccl_exporter.events.logs import Cause

# One bug, or one kill of the whole job, strikes every rank alike. The other causes may belong to a few devices.
_CONTAGIOUS = (Cause.APPLICATION_ERROR, Cause.PROCESS_KILLED)
_SMALLEST_NODE = 4
_LOG_DELAY = 60.0  # A buffered step can be read this long after another node's error.


def failed_first(job: JobEvidence) -> Suspicion | None:
    named = [rank.rank for rank in job.ranks if Sign.AT_FAULT in rank.signs]
    if job.failure is not Cause.GPU_FAULT and len(named) > (1 if job.failure in _CONTAGIOUS else 2):
        # The ranks out of sight have very likely failed the same way.
        is_all_in_sight = len(named) >= max(_SMALLEST_NODE, len(job.ranks))
        if is_all_in_sight or 2 * len(named) > job.world_size:
            return None
    return Suspicion(suspects=tuple(named), assumption=job.assumption) if named else None


def current_failures(job: JobEvidence) -> list[LoggedFailure]:
    """Those of this attempt that the job did not survive, the earliest first."""
    if not job.failures:
        return []
    failed_nodes = {failure.node for failure in job.failures}
    cutoff = max(
        # A launcher's last words about one attempt can be read after the next has started.
        min((rank.first_progress or rank.attempt_began for rank in job.ranks), default=0),
        # A rank that gives up moves its counters once more, so only the progress of every rank counts.
        min((rank.last_progress or 0 for rank in job.ranks), default=0) - causes.OUTLAST_SECONDS,
        max(failure.at or 0 for failure in job.failures) - causes.APART_SECONDS,
        # With no rank in sight, only steps on another node show that the job was started again.
        *(at - _LOG_DELAY for node, at in job.stepped_at.items() if node not in failed_nodes),
    )
    current = [failure for failure in job.failures if (failure.at or 0) >= cutoff]
    current = [replace(each, timed_out_at=None) if (each.timed_out_at or 0) < cutoff else each for each in current]
    return sorted(current, key=lambda failure: (_time(failure), failure.node))


def root_failure(job: JobEvidence) -> Suspicion:
    """Its cause is NONE if no node has logged one."""
    current = current_failures(job)
    # A framework catches a lost peer, and raises an exception of its own.
    if lost := next((each for each in current if each.is_symptom and each.cause in causes.LOST_CONTACT), None):
        later = _time(lost) + causes.TOGETHER_SECONDS
        current = [
            each
            for each in current
            if each.cause is not Cause.APPLICATION_ERROR or each.suspects or _time(each) <= later
        ]
    if decisive := [failure for failure in current if _is_decisive(failure)]:
        cause = causes.likeliest({failure.cause for failure in current if _may_be_root(failure, decisive[0])})
    else:
        cause = causes.likeliest({failure.cause for failure in current}, of_victims=True)
    return Suspicion(cause=cause, suspects=_blamed(job, [failure for failure in current if failure.cause is cause]))


def _time(failure: LoggedFailure) -> float:
    """A timeout is dated by its own line, and not by the teardown after it."""
    if failure.cause is Cause.COLLECTIVE_TIMEOUT and failure.timed_out_at:
        return failure.timed_out_at
    return failure.at or 0


def _is_decisive(failure: LoggedFailure) -> bool:
    if failure.is_symptom is None:
        return failure.cause not in causes.DOUBTFUL or bool(failure.suspects)
    return not failure.is_symptom


def _may_be_root(failure: LoggedFailure, first: LoggedFailure) -> bool:
    """Whether it came with the first decisive failure, explains it, or is trouble from before the job was ended."""
    lead = _time(first) - _time(failure)
    explains_it = failure.cause in causes.CAUSES[first.cause].explained_by
    if _is_decisive(failure) and (lead >= -causes.TOGETHER_SECONDS or explains_it):
        return True
    if first.cause is Cause.TERMINATED:
        return lead > causes.TEARDOWN_SECONDS
    if first.cause not in causes.TIMEOUTS or (failure.is_symptom and failure.cause not in causes.LOST_CONTACT):
        return False
    # A node that logged timeouts too has already put its fault before them.
    is_before_its_timeouts = failure.cause not in causes.NO_FAULT and failure.timed_out_at is not None
    return lead > causes.TOGETHER_SECONDS or is_before_its_timeouts


def _blamed(job: JobEvidence, roots: list[LoggedFailure]) -> tuple[int, ...]:
    """The ranks that all the nodes which name any agree on, unless something elsewhere may have come first."""
    naming = [root for root in roots if root.suspects]
    if not naming or job.mixes_worlds or job.lacks_nodes or (job.ranks and job.unseen):
        return ()
    first = naming[0]
    as_early = [root for root in roots if _time(root) <= _time(first) + causes.TOGETHER_SECONDS]
    if first.cause not in causes.TIMEOUTS and not all(root.suspects for root in as_early):
        return ()  # The named ranks may only be reacting to that node's fault.
    naming_nodes = {root.node for root in naming}
    ends = (rank.exit for rank in job.ranks if rank.node not in naming_nodes)
    if any(end and end.code != 0 and end.at < _time(first) for end in ends):
        return ()  # A rank elsewhere died earlier, and left no word.
    everyone = {rank for root in naming for rank in root.suspects}
    if first.cause is Cause.CUDA_OOM and 2 * len(everyone) <= job.world_size:
        return tuple(sorted(everyone))
    agreed = everyone.intersection(*(root.suspects for root in naming))
    return () if job.world_size and job.is_most(len(agreed)) else tuple(sorted(agreed))
