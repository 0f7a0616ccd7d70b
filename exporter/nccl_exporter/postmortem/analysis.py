"""All that `analyze` reports: the account of a job, and tables of what its ranks said."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.events.logs import Cause, SeqNums
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.postmortem.account import Account, account_of_log, give_account
from nccl_exporter.postmortem.bundles import Saved, choose_bundle, exit_codes_of, seqnums_of, with_bundle
from nccl_exporter.postmortem.citations import describe_work
from nccl_exporter.postmortem.dump_evidence import Dumps
from nccl_exporter.postmortem.failure import Failure
from nccl_exporter.state.job_log import JobLog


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
    account: Account
    has_dumps: bool
    on_nccl2: bool
    notes: list[str]
    finished: bool  # a log says that training reached its end
    last_step: int | None
    non_finite_losses: int
    world_size: int | None
    timeouts: list[TimeoutRow]  # of the whole input, where the account concerns the latest failure
    seqnums: list[SeqNumsRow]
    exit_codes: dict[int, int]
    seen_of_rank: dict[int, str]  # what each rank itself reported in the latest failure
    saved: WholeJob | None = None  # the bundle that the account rests on


def analyse(log: JobLog, dumps: Sequence[RecorderDump], bundles: Sequence[Saved] = ()) -> Analysis:
    failure, dumped = Failure(log, whole_job=True, last_run_only=True), Dumps(dumps)
    account = give_account(failure, dumped, quote=True)
    notes = [_note_stale(stale, reason) for reason, stale in dumped.set_aside.items()]
    notes += [
        f"{run.file}:{run.event.line}: another run starts here, and only the last is judged"
        for run in log.last_runs()[:3]
    ]
    if not account.failed and (earlier := account_of_log(log, whole_job=True)).failed:
        account, first = replace(account, resumed=True), earlier.citations[0]
        notes.append(f"{first.file}:{first.line}: an earlier run failed with {earlier.cause}: {first.text}")
    saved, passed_over = choose_bundle(bundles, failure, dumped)
    if saved:
        account = with_bundle(account, saved, failure, dumped)
    job = saved.job if saved else None
    counters = [*(seqnums_of(job) if job else ()), *(known.event for known in log.counters()), *dumped.seqnums()]
    exit_codes = log.exit_codes(whole_job=True) if failure.episodes else {}
    seen_of_rank = {number: rank.detail.state.value for number, rank in job.ranks.items()} if job else {}
    timeouts = sorted(log.timeouts(whole_job=True), key=lambda known: known.sighting.order)
    return Analysis(
        account=account,
        has_dumps=bool(dumps),
        on_nccl2=any(known.event.is_of_nccl2 for known in failure.timeouts),
        notes=notes + passed_over,
        finished=log.finished,
        last_step=job.step if job and log.last_step is None else log.last_step,
        non_finite_losses=log.non_finite_losses,
        world_size=log.world_size,
        timeouts=[
            TimeoutRow(known.rank, known.group, event.group_rank, event.seq, event.op, event.timeout_ms)
            for known in timeouts
            if known.is_counted
            for event in [known.event]
        ],
        seqnums=_latest(counters),
        exit_codes=dict(sorted({**(exit_codes_of(job) if job else {}), **exit_codes}.items())),
        seen_of_rank=seen_of_rank | _seen_of_rank(failure) if account.failed else {},
        saved=job,
    )


def _note_stale(dumps: list[RecorderDump], reason: str) -> str:
    more = f" and {len(dumps) - 1} more" if len(dumps) > 1 else ""
    return f"{dumps[0].file}{more}: set aside as of another attempt, job or moment, since {reason}"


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
