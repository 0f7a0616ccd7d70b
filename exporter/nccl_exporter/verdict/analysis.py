"""Joins what a job's logs and its Flight Recorder dumps say into one account of the job."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.events.logs import Cause, SeqNums
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.verdict.dumps import DumpFindings, judge_dumps
from nccl_exporter.verdict.findings import Evidence, Failure
from nccl_exporter.verdict.postmortem import Verdict, judge_failure
from nccl_exporter.verdict.stragglers import describe_work

# Logs that show only these have seen the waiting and not the reason, so dumps know better.
_VAGUE = (Cause.NONE, Cause.UNKNOWN, Cause.COLLECTIVE_TIMEOUT, Cause.COLLECTIVE_MISMATCH, Cause.WATCHDOG_HANG)


class TimeoutRow(Struct, frozen=True, gc=False):
    rank: int | None
    group: str | None
    group_rank: int | None
    seq: int | None
    op: str | None
    timeout_ms: int | None


class SeqNumsRow(Struct, frozen=True, gc=False):
    rank: int | None
    group: str | None
    group_rank: int | None
    last_enqueued: int | None
    last_completed: int | None


class Analysis(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    has_dumps: bool
    finished: bool  # a log says that training reached its end
    last_step: int | None
    non_finite_losses: int
    world_size: int | None
    timeouts: list[TimeoutRow]  # of the whole input, where the verdict concerns the latest failure
    seqnums: list[SeqNumsRow]
    exit_codes: dict[int, int]
    seen_of_rank: dict[int, str]  # what each rank itself reported in the latest failure


def analyse(log: JobLog, dumps: Sequence[RecorderDump]) -> Analysis:
    failure = Failure(log, whole_job=True)
    verdict = judge_failure(failure, quote=True)
    counters = [known.event for known in log.counters()]
    if dumps:
        from_dumps = judge_dumps(dumps)
        verdict = _merge(verdict, from_dumps)
        counters += from_dumps.seqnums
    timeouts = sorted(log.timeouts(whole_job=True), key=lambda known: known.sighting.order)
    return Analysis(
        verdict=verdict,
        has_dumps=bool(dumps),
        finished=log.finished,
        last_step=log.last_step,
        non_finite_losses=log.non_finite_losses,
        world_size=log.world_size,
        timeouts=[
            TimeoutRow(known.rank, known.group, event.group_rank, event.seq, event.op, event.timeout_ms)
            for known in timeouts
            for event in [known.event]
        ],
        seqnums=_latest(counters),
        exit_codes=dict(sorted(log.exit_codes(whole_job=True).items())),
        seen_of_rank=_seen_of_rank(failure) if verdict.failed else {},
    )


def _merge(verdict: Verdict, dumps: DumpFindings) -> Verdict:
    if dumps.cause is Cause.NONE:
        return verdict
    evidence = tuple(Evidence(file, None, text) for file, text in dumps.evidence)
    if verdict.cause not in _VAGUE or not (dumps.suspect_ranks or dumps.cause is Cause.COLLECTIVE_MISMATCH):
        cause = dumps.cause if verdict.cause in (Cause.NONE, Cause.UNKNOWN) else verdict.cause
        return replace(verdict, failed=True, cause=cause, evidence=verdict.evidence + evidence)
    return Verdict(
        failed=True,
        cause=verdict.cause if verdict.cause is Cause.COLLECTIVE_MISMATCH else dumps.cause,
        suspect_ranks=dumps.suspect_ranks,
        evidence=evidence + verdict.evidence,
        reason_items=min(2, len(evidence)),
    )


def _latest(counters: list[SeqNums]) -> list[SeqNumsRow]:
    rows = {
        (known.rank, known.group_rank if known.rank is None else None, known.group): SeqNumsRow(
            known.rank, known.group, known.group_rank, known.last_enqueued, known.last_completed
        )
        for known in counters
    }
    return sorted(rows.values(), key=lambda row: (row.rank is None, row.rank or 0))


def _seen_of_rank(failure: Failure) -> dict[int, str]:
    seen: dict[int, str] = {}
    for known in failure.timeouts:
        if known.rank is not None:
            seen.setdefault(known.rank, f"timed out in {describe_work(known)}")
    for finding in sorted(failure.findings, key=lambda finding: (finding.role, finding.cause is Cause.UNKNOWN)):
        if finding.rank is not None and not finding.is_exit:
            seen.setdefault(finding.rank, finding.summary)
    return seen
