"""Says why a job failed and which ranks are to blame, from its logs."""

from collections import Counter, defaultdict

from msgspec import Struct

from nccl_exporter.events.logs import Cause, Exit, Fault, Role, Severity
from nccl_exporter.parsers.secrets import without_secrets
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.verdict.findings import Evidence, Failure, Finding
from nccl_exporter.verdict.roots import WAITING, find_roots
from nccl_exporter.verdict.stragglers import Lead, describe_waits, find_mismatch, find_straggler, name_ranks

_EVIDENCE_KEPT = 12
_ONE_NODE = "the job ran on one node, so that local ranks are global"
_WORLD_GROUP = "the log's rank is that of the world group"


class Verdict(Struct, frozen=True, kw_only=True):
    failed: bool
    cause: Cause
    suspect_ranks: tuple[int, ...] = ()
    evidence: tuple[Evidence, ...] = ()  # the reason comes first
    reason_items: int = 1  # how many of those it takes
    assumption: str | None = None  # what the suspects rest on
    resumed: bool = False  # the job was started again after this failure


def judge(log: JobLog, *, whole_job: bool) -> Verdict:
    """Without `whole_job`, no rank is blamed for its silence."""
    return judge_failure(Failure(log, whole_job=whole_job), quote=False)


def judge_failure(failure: Failure, *, quote: bool) -> Verdict:
    """With `quote`, the evidence has each exception's own text."""
    roots = find_roots(failure)
    if not roots:
        return Verdict(failed=False, cause=Cause.NONE)
    cause, lead = _blame(failure, roots)
    root_ids = set(map(id, roots))
    others = [finding for finding in failure.findings if id(finding) not in root_ids]
    reasons, waits = _describe(failure, roots, quote), list(describe_waits(failure))
    reason_items = 2 if lead.evidence else 1
    if roots[0].cause is not Cause.COLLECTIVE_TIMEOUT:
        evidence = [*reasons[:1], *lead.evidence, *reasons[1:], *waits]
    elif cause is Cause.COLLECTIVE_MISMATCH:
        evidence = [*lead.evidence, *waits, *reasons]
    else:
        evidence = [*waits[:1], *lead.evidence, *waits[1:], *reasons]
        reason_items = reason_items if waits else 1
    return Verdict(
        failed=True,
        cause=cause,
        suspect_ranks=lead.suspects,
        evidence=tuple(evidence + _describe(failure, others, quote))[:_EVIDENCE_KEPT],
        reason_items=reason_items,
        assumption=lead.assumption if lead.suspects else None,
        resumed=all(episode.resumed for episode in failure.episodes if episode.severity > Severity.HINT),
    )


def _blame(failure: Failure, roots: list[Finding]) -> tuple[Cause, Lead]:
    cause = roots[0].cause
    if cause in WAITING:
        if mismatch := find_mismatch(failure):
            return Cause.COLLECTIVE_MISMATCH, mismatch
        return cause, find_straggler(failure) or Lead()
    accusations = {
        (f.rank, rank) for f in roots if isinstance(f.sighting.event, Fault) for rank in f.sighting.event.blames
    }
    votes = Counter(rank for _, rank in accusations).most_common(2)
    if cause is Cause.COLLECTIVE_MISMATCH:
        # Each rank names the first that differs from itself, so the odd one is named by all the others.
        is_clear = bool(votes) and votes[0][1] >= 2 and all(count == 1 for _, count in votes[1:])
        if not is_clear:
            return cause, Lead()
        text = f"{votes[0][1]} ranks say that rank {votes[0][0]} differs from them"
        return cause, Lead((votes[0][0],), (Evidence.at(roots[0].sighting, text),))
    if cause is Cause.RENDEZVOUS_FAILURE:
        is_clear = len(votes) == 1 and all(root.rank != votes[0][0] for root in roots)
        return cause, Lead((votes[0][0],) if is_clear else ())
    return cause, _at_fault(failure, roots)


def _at_fault(failure: Failure, roots: list[Finding]) -> Lead:
    own = [root for root in roots if root.role is Role.ORIGIN and root.severity > Severity.HINT]
    if roots[0].cause is Cause.HOST_OOM and not own:
        own = [f for f in failure.findings if f.cause is Cause.PROCESS_KILLED and f.role is Role.ORIGIN]
    if not own:
        return Lead()
    if own[0].cause is Cause.CUDA_ERROR:
        # A kernel's own message has no prefix. The exception that follows has one, and may be worded otherwise.
        own = [root for root in own if root.rank is not None] or own
    # Ranks that fail differently from the first may only be reacting to it.
    alike = next((root for root in own if root.is_exit and root.rank is not None), own[0]).summary
    own = [root for root in own if root.summary == alike or root.cause is Cause.CUDA_OOM]
    ranks = {root.rank for root in own if root.rank is not None}
    if not ranks:
        return _by_group_rank(failure, own) or _only_death(failure)
    # What every rank does is a fault of the job, not of a rank.
    is_everyone = len(ranks) >= failure.stated_size >= 2
    if own[0].cause in (Cause.APPLICATION_ERROR, Cause.PROCESS_KILLED) and len(ranks) >= 2:
        is_everyone = len(ranks) >= failure.size or (len(ranks) >= 4 and ranks == failure.log.ranks())
    return Lead() if is_everyone else _name(failure, [root for root in own if root.rank is not None])


def _name(failure: Failure, findings: list[Finding]) -> Lead:
    ranks = {finding.rank for finding in findings if finding.rank is not None}
    return Lead(tuple(sorted(ranks)), assumption=None if ranks <= failure.log.ranks() else _ONE_NODE)


def _by_group_rank(failure: Failure, own: list[Finding]) -> Lead | None:
    """Before 2.2 the watchdog's `[Rank N]` is all there is."""
    events = [finding.sighting.event for finding in own]
    ranks = {event.group_rank for event in events if isinstance(event, Fault) and event.group_rank is not None}
    if not ranks or failure.log.has_subgroups or len(ranks) >= failure.stated_size >= 2:
        return None
    return Lead(tuple(sorted(ranks)), assumption=_WORLD_GROUP)


def _only_death(failure: Failure) -> Lead:
    """An error with no prefix belongs to the one worker that the launcher found dead."""
    deaths = [
        finding
        for finding in failure.findings
        if finding.is_exit
        and finding.cause not in (Cause.UNKNOWN, Cause.TERMINATED)
        and finding.sighting.event.local_rank is not None
    ]
    printed_once = sum(episode.unranked_errors for episode in failure.episodes) <= 1
    is_clear = len(deaths) == 1 and printed_once and deaths[0].rank not in failure.victims
    return _name(failure, deaths) if is_clear else Lead()


def _describe(failure: Failure, findings: list[Finding], quote: bool) -> list[Evidence]:
    has_better = any(finding.cause is not Cause.UNKNOWN for finding in failure.findings)
    by_summary = defaultdict(list)
    for finding in findings:
        event = finding.sighting.event
        is_noise = isinstance(event, Fault) and event.cause is Cause.UNKNOWN and has_better
        if not is_noise and (isinstance(event, Fault | Exit) or not failure.timeouts):
            by_summary[finding.summary].append(finding)
    evidence = []
    for summary, alike in list(by_summary.items())[:_EVIDENCE_KEPT]:
        ranks = {finding.rank for finding in alike if finding.rank is not None}
        text = f"{name_ranks(ranks)}: {summary}" if ranks else summary
        event = alike[0].sighting.event
        if quote and isinstance(event, Fault) and event.message:
            text += f": {without_secrets(event.message)}"
        evidence.append(Evidence.at(alike[0].sighting, text))
    return evidence
