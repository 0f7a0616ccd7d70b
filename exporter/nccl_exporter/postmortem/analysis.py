"""All that `analyze` reports: the verdict on a job, and tables of what its ranks said."""

from collections.abc import Sequence

from msgspec import Struct

from nccl_exporter.blame import Status, Verdict, judge
from nccl_exporter.events.logs import Cause, SeqNums, Severity
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.postmortem.account import Account, account_of_log, joint_evidence
from nccl_exporter.postmortem.bundles import Saved, choose_bundle, exit_codes_of, seqnums_of
from nccl_exporter.postmortem.dump_evidence import Dumps
from nccl_exporter.postmortem.failure import Failure
from nccl_exporter.postmortem.timed_out import describe_work
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.state.timeouts import KnownTimeout


class Analysis(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    log: JobLog
    account: Account  # of the logs and dumps alone
    saved: Saved | None  # the bundle that was judged with them
    earlier: Account | None  # of an earlier run that failed, if the last did not
    resumed: bool  # the job was started again after a failure
    notes: list[str]
    last_step: int | None
    timeouts: list[KnownTimeout]  # of the whole input, where the verdict concerns the latest failure
    seqnums: list[SeqNums]
    exit_codes: dict[int, int]
    seen_of_rank: dict[int, str]  # what each rank itself reported in the latest failure

    @property
    def is_still_stalled(self) -> bool:
        """Whether a bundle shows a stall, and no log or dump shows how that ended."""
        return self.verdict.status is Status.STALLED and not self.account.verdict.failed


def analyse(log: JobLog, dumps: Sequence[RecorderDump], bundles: Sequence[Saved] = ()) -> Analysis:
    account = account_of_log(log, whole_job=True, last_run=True, dumps=Dumps(dumps))
    failure, dumped = account.logs.failure, account.dumps
    notes = [_note_stale(stale, reason) for reason, stale in dumped.set_aside.items()]
    notes += [
        f"{run.file}:{run.event.line}: another run starts here, and only the last is judged"
        for run in log.last_runs()[:3]
    ]
    earlier = None
    if not account.verdict.failed and (whole := account_of_log(log, whole_job=True)).verdict.failed:
        earlier = whole
    troubles = [episode for episode in failure.episodes if episode.severity > Severity.HINT]
    is_resumed = bool(account.logs.roots) and all(episode.resumed for episode in troubles)
    saved, passed_over = choose_bundle(bundles, failure, dumped)
    job = saved.job if saved else None
    verdict = judge(joint_evidence(account.logs, dumped), job.evidence) if job else account.verdict
    counters = [*(seqnums_of(job) if job else ()), *(known.event for known in log.counters()), *dumped.seqnums()]
    exit_codes = log.exit_codes(whole_job=True) if failure.episodes else {}
    seen_of_rank = {number: str(rank.state) for number, rank in job.ranks.items()} if job else {}
    timeouts = sorted(log.timeouts(whole_job=True), key=lambda known: known.sighting.order)
    return Analysis(
        verdict=verdict,
        log=log,
        account=account,
        saved=saved,
        earlier=earlier,
        resumed=earlier is not None or (is_resumed and not (job and verdict == job.verdict)),
        notes=notes + passed_over,
        last_step=job.step if job and log.last_step is None else log.last_step,
        timeouts=[known for known in timeouts if known.is_counted],
        seqnums=_latest(counters),
        exit_codes=dict(sorted({**(exit_codes_of(job) if job else {}), **exit_codes}.items())),
        seen_of_rank=seen_of_rank | _seen_of_rank(failure) if verdict.failed else {},
    )


def _note_stale(dumps: list[RecorderDump], reason: str) -> str:
    more = f" and {len(dumps) - 1} more" if len(dumps) > 1 else ""
    return f"{dumps[0].file}{more}: set aside as of another attempt, job or moment, since {reason}"


def _latest(counters: list[SeqNums]) -> list[SeqNums]:
    rows = {(known.rank, known.group_rank if known.rank is None else None, known.group): known for known in counters}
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
