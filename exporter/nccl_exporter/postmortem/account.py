"""Why a job failed, by its logs and dumps: the cause, the verdict, and the lines that show them."""

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.blame import JobEvidence, Reason, Verdict, judge
from nccl_exporter.events.logs import Cause, Severity
from nccl_exporter.postmortem.citations import Citation, cite_dumps, cite_findings, cite_timeouts, cite_verdict
from nccl_exporter.postmortem.dump_evidence import Dumps
from nccl_exporter.postmortem.failure import Failure
from nccl_exporter.postmortem.log_evidence import Logs
from nccl_exporter.state.job_log import JobLog

_CITATIONS_KEPT = 12
_BY_DUMPS = (Reason.HALTED, Reason.ALONE_HALTED, Reason.LEFT_BEHIND, Reason.CYCLE)
_WHOLE_JOB = "these files hold the output of every rank on the nodes that they cover"
_WORLD_GROUP = "the kernel's ranks are those of the world group"
_EVERY_RANK = "these files show every rank of the job"


class Account(Struct, frozen=True, kw_only=True):
    cause: Cause = Cause.NONE
    verdict: Verdict = Verdict()
    citations: tuple[Citation, ...] = ()  # the reason comes first
    reason_items: int = 1  # how many of those it takes
    assumption: str | None = None  # what the suspects rest on
    resumed: bool = False  # the job was started again after this failure
    is_stall: bool = False  # it was seen to stand still, and no log has to show that it failed

    @property
    def failed(self) -> bool:
        return self.cause is not Cause.NONE

    @property
    def suspect_ranks(self) -> tuple[int, ...]:
        return self.verdict.suspects


def account_of_log(log: JobLog, *, whole_job: bool) -> Account:
    """Without `whole_job`, no rank is blamed for its silence."""
    return give_account(Failure(log, whole_job=whole_job), Dumps(()), quote=False)


def give_account(failure: Failure, dumps: Dumps, *, quote: bool) -> Account:
    """With `quote`, the citations have each exception's own text."""
    logs = Logs(failure)
    if not logs.roots and not dumps.waiting:
        return Account()
    evidence = joint_evidence(logs, dumps)
    verdict = judge(evidence)
    cause = _cause(logs.cause, verdict, bool(dumps.waiting))
    root_ids = set(map(id, logs.roots))
    roots = cite_findings(failure, logs.roots, quote)
    others = cite_findings(failure, [finding for finding in failure.findings if id(finding) not in root_ids], quote)
    lead, timeouts, dumped = cite_verdict(verdict, logs, dumps), list(cite_timeouts(failure)), list(cite_dumps(dumps))
    if verdict.reason in _BY_DUMPS or not logs.roots:
        reason, rest = [*lead, *dumped[:1]], [*dumped[1:], *timeouts, *roots, *others]
    elif verdict.reason is Reason.MISMATCH:
        reason, rest = lead, [*timeouts, *dumped, *roots, *others]
    elif logs.cause is Cause.COLLECTIVE_TIMEOUT:
        reason, rest = [*timeouts[:1], *lead], [*timeouts[1:], *dumped, *roots, *others]
    else:
        reason, rest = [*roots[:1], *lead], [*roots[1:], *timeouts, *dumped, *others]
    assumptions = {
        Reason.SILENT: _WHOLE_JOB,
        Reason.GPU_NOT_STARTED: None if evidence.size_is_sure else _EVERY_RANK,
        Reason.ACCUSED: _WORLD_GROUP if any(accuser.traps for accuser in logs.accusers) else None,
        Reason.OWN_FAULT: logs.owners.assumption,
    }
    return Account(
        cause=cause,
        verdict=verdict,
        citations=tuple(reason + rest)[: _CITATIONS_KEPT + len(dumped)],
        reason_items=min(max(len(reason), 1), 2),
        assumption=assumptions.get(verdict.reason),
        resumed=bool(logs.roots) and all(each.resumed for each in failure.episodes if each.severity > Severity.HINT),
    )


def joint_evidence(logs: Logs, dumps: Dumps) -> JobEvidence:
    logged = logs.evidence()
    if not dumps.waiting:  # They were not taken in this stall.
        return logged
    # A log only lets a group's size be estimated.
    estimates = {group: size for group, size in logged.group_sizes.items() if group not in dumps.listed_sizes}
    return JobEvidence.join(dumps.evidence(), replace(logged, group_sizes=estimates))


def _cause(logged: Cause, verdict: Verdict, dumps_wait: bool) -> Cause:
    if verdict.reason in (Reason.MISMATCH, Reason.CYCLE):
        return Cause.COLLECTIVE_MISMATCH
    # These logs have seen no reason for the waiting, and the dumps have seen the waiting itself.
    is_vague = logged in (Cause.NONE, Cause.UNKNOWN) or (logged is Cause.WATCHDOG_HANG and verdict.reason in _BY_DUMPS)
    return Cause.COLLECTIVE_TIMEOUT if dumps_wait and is_vague else logged
