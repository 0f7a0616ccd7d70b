"""A bundle beside a job's logs and dumps. It saw the stall from every node at once, and before the job was ended."""

from collections.abc import Sequence
from typing import NamedTuple

from nccl_exporter.blame import Status
from nccl_exporter.events.logs import SeqNums
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.postmortem.dump_evidence import Dumps
from nccl_exporter.postmortem.failure import Failure

# A log can be buffered, and so be some steps ahead of what the daemon had read of it.
_STEPS_UNREAD = 2


class Saved(NamedTuple):
    job: WholeJob
    file: str


def choose_bundle(bundles: Sequence[Saved], failure: Failure, dumps: Dumps) -> tuple[Saved | None, list[str]]:
    """The latest that shows a stall, or else the latest. The notes are about the others."""
    fitting, notes = [], []
    for saved in bundles:
        if any(_went_on(saved.job, other.job) for other in bundles):
            notes.append(f"{saved.file}: set aside, since a later bundle shows that the job went on")
        elif reason := _why_stale(saved.job, failure, dumps):
            notes.append(f"{saved.file}: set aside as of another attempt, job or moment, since {reason}")
        else:
            fitting.append(saved)
    fitting.sort(key=lambda saved: (saved.job.status is Status.STALLED, saved.job.bundle.time), reverse=True)
    notes += [f"{saved.file}: passed over, since only one bundle is judged" for saved in fitting[1:]]
    return next(iter(fitting), None), notes


def _went_on(job: WholeJob, later: WholeJob) -> bool:
    """Whether the very processes that waited have all made progress since."""
    waited = [(rank, later.ranks.get(rank.rank)) for rank in job.waiters]
    return bool(waited) and all(
        again is not None
        and (again.node, again.pid) == (rank.node, rank.pid)
        and (again.last_progress or 0) > job.seen_at[rank.rank]
        for rank, again in waited
    )


def _why_stale(job: WholeJob, failure: Failure, dumps: Dumps) -> str:
    log, size = failure.log, job.evidence.world_size
    if size and max(log.world_size or 0, max(log.ranks(), default=0) + 1, max(dumps.ranked, default=0) + 1) > size:
        return f"its job has {size} ranks, and the other files show more"
    if job.status is not Status.STALLED:
        return ""
    awaited = {wait.seq for rank in job.evidence.ranks for wait in rank.waits if wait.seq is not None}
    # A log numbers sends and receives too, and names groups in its own way, so only the numbers are compared.
    timed_out = {known.event.seq for known in failure.timeouts if known.event.op not in ("SEND", "RECV", "COALESCED")}
    later = (timed_out | {wait.seq for _, wait in dumps.waiting}) - {None}
    if awaited and later:
        return "its ranks wait in other collectives" if awaited.isdisjoint(later) else ""
    went_on = log.finished or (job.step is not None and (log.last_step or 0) > job.step + _STEPS_UNREAD)
    return "the log shows that the job went on" if went_on else ""


def seqnums_of(job: WholeJob) -> list[SeqNums]:
    return [
        SeqNums(rank=rank.rank, group=group, last_enqueued=at.enqueued, last_completed=at.completed)
        for rank in job.evidence.ranks
        for group, at in sorted((rank.positions or {}).items())
    ]


def exit_codes_of(job: WholeJob) -> dict[int, int]:
    return {rank.rank: rank.exit.code for rank in job.evidence.ranks if rank.exit and rank.exit.code is not None}
