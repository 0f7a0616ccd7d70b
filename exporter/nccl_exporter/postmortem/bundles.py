"""A bundle beside a job's logs and dumps. It saw the stall from every node at once, and before the job was ended."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from nccl_exporter.blame import OF_WAITING, JobEvidence, Stands, Verdict, judge, stall_or_later_failure
from nccl_exporter.events.logs import Cause, SeqNums
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection import findings
from nccl_exporter.inspection.wait_graph import wait_graph
from nccl_exporter.inspection.whole_job import Status, WholeJob
from nccl_exporter.postmortem.account import Account, joint_evidence
from nccl_exporter.postmortem.citations import Citation
from nccl_exporter.postmortem.dump_evidence import Dumps
from nccl_exporter.postmortem.failure import Failure
from nccl_exporter.postmortem.log_evidence import Logs

# What a job logs when somebody ends it, or when its ranks lose each other as a result.
_OF_THE_END = (
    Cause.NONE,
    Cause.UNKNOWN,
    Cause.TERMINATED,
    Cause.PROCESS_KILLED,
    Cause.APPLICATION_ERROR,
    Cause.RENDEZVOUS_FAILURE,
)
_SHOWN = 6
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
    for job, file in fitting[:1]:
        if job.status not in (Status.STALLED, Status.FAILED):
            notes.append(f"{file}: when it was saved, the job was {job.status}")
        notes += [f"{file}: {line}" for line in findings.out_of_sight(job)[:_SHOWN]]
    return next(iter(fitting), None), notes


def _went_on(job: WholeJob, later: WholeJob) -> bool:
    """Whether the very processes that waited have all made progress since."""
    waited = [(rank, later.ranks.get(rank.detail.rank)) for rank in job.waiters]
    return bool(waited) and all(
        again is not None
        and (again.evidence.node, again.detail.pid) == (rank.evidence.node, rank.detail.pid)
        and (again.detail.last_progress or 0) > rank.now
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


def with_bundle(logged: Account, saved: Saved, failure: Failure, dumps: Dumps) -> Account:
    """`logged` is what the logs and dumps show by themselves."""
    job, cited = saved.job, _cite(saved)
    is_stall = job.status is Status.STALLED
    own = Account(cause=job.cause, verdict=job.verdict, citations=cited + logged.citations, is_stall=is_stall)
    if not own.failed:
        return logged
    if not logged.failed:
        return own
    explained = replace(logged, citations=logged.citations + cited)
    if not is_stall:
        return explained
    if job.verdict.names_something:
        return _with_a_suspect(own, explained, job)
    if logged.cause not in OF_WAITING:
        return own if logged.cause in _OF_THE_END else explained
    # The logs and dumps may show ranks that were out of sight. The bundle may clear one that they would name.
    joined = judge(JobEvidence.join(job.evidence, joint_evidence(Logs(failure), dumps)))
    return explained if joined.suspects == logged.suspect_ranks != () else own


def _with_a_suspect(own: Account, explained: Account, job: WholeJob) -> Account:
    """`explained` is the logs' account."""
    was_busy = any(job.ranks[rank].detail.state is RankState.BUSY for rank in job.verdict.suspects)
    stands = stall_or_later_failure(job.verdict.suspects, was_busy, explained.cause, explained.suspect_ranks)
    if stands is Stands.THE_FAILURE_WITH_NO_SUSPECT:
        return replace(explained, verdict=Verdict(), assumption=None)
    return own if stands is Stands.THE_STALL else explained


def _cite(saved: Saved) -> tuple[Citation, ...]:
    job = saved.job
    lines = [
        *(findings.reasons(job) if job.verdict.names_something else [findings.headline(job), *findings.reasons(job)]),
        *map(findings.describe_waiting, islice(wait_graph(job), _SHOWN)),
        *findings.hardware_events(job)[:_SHOWN],
    ]
    return tuple(Citation(saved.file, None, line.removesuffix(".")) for line in lines)


def seqnums_of(job: WholeJob) -> list[SeqNums]:
    return [
        SeqNums(rank=rank.rank, group=group, last_enqueued=at.enqueued, last_completed=at.completed)
        for rank in job.evidence.ranks
        for group, at in sorted((rank.positions or {}).items())
    ]


def exit_codes_of(job: WholeJob) -> dict[int, int]:
    return {rank.rank: rank.exit.code for rank in job.evidence.ranks if rank.exit and rank.exit.code is not None}
