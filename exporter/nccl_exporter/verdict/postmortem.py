"""Says why a job failed and which ranks are to blame, from its logs.

The first real fault is the cause, and what follows it is a consequence, unless it explains the first: an OOM kill
reported after the death that it caused, for example. What victims print decides only when nothing else does.
"""

from collections import Counter

from msgspec import Struct

from nccl_exporter.events.logs import Cause, Clock, Exit, Fault, Role, Severity
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.parsers.secrets import without_secrets
from nccl_exporter.verdict.findings import Evidence, Failure, Finding
from nccl_exporter.verdict.stragglers import Lead, describe_waits, find_mismatch, find_straggler, name_ranks

# Of causes that nothing puts in order, the first here is the likeliest root.
_PRIORITY = (
    Cause.GPU_FAULT,
    Cause.HOST_OOM,
    Cause.CUDA_OOM,
    Cause.CUDA_ERROR,
    Cause.COLLECTIVE_MISMATCH,
    Cause.PROCESS_KILLED,
    Cause.APPLICATION_ERROR,
    Cause.NETWORK_ERROR,
    Cause.NCCL_ERROR,
    Cause.RENDEZVOUS_FAILURE,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.WATCHDOG_HANG,
    Cause.TERMINATED,
    Cause.UNKNOWN,
)
_VICTIM_PRIORITY = (
    Cause.NETWORK_ERROR,
    Cause.NCCL_ERROR,
    Cause.COLLECTIVE_TIMEOUT,
    Cause.RENDEZVOUS_FAILURE,
    Cause.WATCHDOG_HANG,
    Cause.PROCESS_KILLED,
    Cause.APPLICATION_ERROR,
    Cause.TERMINATED,
    Cause.UNKNOWN,
)
_DEVICE = {Cause.GPU_FAULT, Cause.HOST_OOM, Cause.CUDA_OOM}
_LOCAL = _DEVICE | {Cause.CUDA_ERROR, Cause.COLLECTIVE_MISMATCH}
# What can explain each cause, even when it is printed later.
_EXPLAINED_BY = {
    Cause.CUDA_ERROR: _DEVICE,
    Cause.CUDA_OOM: {Cause.GPU_FAULT},
    Cause.PROCESS_KILLED: _LOCAL,
    Cause.APPLICATION_ERROR: _LOCAL,
    Cause.NETWORK_ERROR: _DEVICE | {Cause.PROCESS_KILLED},
    Cause.NCCL_ERROR: _LOCAL | {Cause.NETWORK_ERROR},
    Cause.RENDEZVOUS_FAILURE: _DEVICE | {Cause.PROCESS_KILLED},
    Cause.COLLECTIVE_TIMEOUT: _DEVICE,
    Cause.WATCHDOG_HANG: _DEVICE,
    Cause.TERMINATED: {Cause.HOST_OOM},
}
_WAITING = (Cause.COLLECTIVE_TIMEOUT, Cause.WATCHDOG_HANG)
_EVIDENCE_KEPT = 12


class Verdict(Struct, frozen=True, kw_only=True):
    failed: bool
    cause: Cause
    suspect_ranks: tuple[int, ...] = ()
    evidence: tuple[Evidence, ...] = ()  # the reason comes first
    assumption: str | None = None  # what the suspects rest on
    resumed: bool = False  # the job trained again after this failure


def judge(log: JobLog, *, whole_job: bool, quote: bool = False) -> Verdict:
    """Without `whole_job`, no rank is blamed for its silence. With `quote`, evidence has exceptions' own text."""
    failure = Failure(log, whole_job=whole_job)
    if all(finding.severity is Severity.HINT for finding in failure.findings):
        return Verdict(failed=False, cause=Cause.NONE)
    roots = _roots(failure)
    cause = roots[0].cause
    lead = None
    if cause in _WAITING or (cause is Cause.UNKNOWN and failure.timeouts):
        if lead := find_mismatch(failure):
            cause = Cause.COLLECTIVE_MISMATCH
        else:
            lead = find_straggler(failure)
    elif cause is Cause.COLLECTIVE_MISMATCH:
        lead = Lead(_outvoted(roots), ())
    elif cause is Cause.RENDEZVOUS_FAILURE:
        lead = Lead(tuple(sorted(set(_votes(roots)) - {root.rank for root in roots})[:1]) if _agree(roots) else (), ())
    else:
        lead = Lead(_at_fault(failure, roots), ())
    waits = list(describe_waits(failure))
    root_ids = set(map(id, roots))
    others = [finding for finding in failure.findings if id(finding) not in root_ids]
    reasons = _describe(failure, roots, quote)
    leads = list(lead.evidence) if lead else []
    first = waits + leads + reasons if roots[0].cause is Cause.COLLECTIVE_TIMEOUT else reasons + leads + waits
    return Verdict(
        failed=True,
        cause=cause,
        suspect_ranks=lead.suspects if lead else (),
        evidence=tuple(first + _describe(failure, others, quote))[:_EVIDENCE_KEPT],
        assumption=lead.assumption if lead else None,
        resumed=all(log.has_resumed(episode) for episode in failure.episodes),
    )


def _roots(failure: Failure) -> list[Finding]:
    """The findings of the root cause, earliest first."""
    errors = [finding for finding in failure.findings if finding.severity > Severity.HINT]
    symptoms = [finding for finding in errors if finding.role is Role.VICTIM]
    decisive = _without_echoes([finding for finding in errors if finding.role is not Role.VICTIM], symptoms)
    decisive = [finding for finding in decisive if not _outlived(failure, finding)]
    candidates = _without_consequences(failure, decisive)
    if candidates:
        cause = min((finding.cause for finding in candidates), key=_PRIORITY.index)
        roots = [finding for finding in candidates if finding.cause is cause]
        if cause in (*_WAITING, Cause.TERMINATED):
            return _earlier_trouble(failure, roots[0], symptoms) or roots
        return roots
    hints = [finding for finding in failure.findings if finding.role is not Role.VICTIM]
    if hints and all(finding.cause is Cause.UNKNOWN or finding.is_exit for finding in symptoms):
        return hints[-1:]
    # An abort or an exit code says only that the process ended.
    telling = [finding for finding in symptoms if not finding.is_exit and finding.cause is not Cause.UNKNOWN]
    pool = telling or symptoms or errors
    cause = min((finding.cause for finding in pool), key=lambda cause: (*_VICTIM_PRIORITY, cause).index(cause))
    return [finding for finding in pool if finding.cause is cause]


def _without_echoes(decisive: list[Finding], symptoms: list[Finding]) -> list[Finding]:
    """Frameworks catch a lost peer or a dead worker and raise an exception of their own."""
    first: dict[int | None, Finding] = {}
    for symptom in symptoms:
        if symptom.cause not in (Cause.UNKNOWN, Cause.APPLICATION_ERROR) and not symptom.is_exit:
            first.setdefault(symptom.rank, symptom)
    earliest = next(iter(first.values()), None)

    def is_echo(finding: Finding) -> bool:
        symptom = earliest if finding.rank is None else first.get(finding.rank)
        return finding.cause is Cause.APPLICATION_ERROR and bool(symptom and finding.sighting.follows(symptom.sighting))

    return [finding for finding in decisive if not is_echo(finding)]


def _outlived(failure: Failure, finding: Finding) -> bool:
    """A rank that timed out was alive and waiting, so its crash or its exception came from that."""
    return finding.rank in failure.timed_out and finding.cause is Cause.PROCESS_KILLED and finding.is_exit


def _without_consequences(failure: Failure, decisive: list[Finding]) -> list[Finding]:
    first_in_file: dict[str, Finding] = {}
    first_by_clock: dict[Clock, Finding] = {}
    for finding in decisive:
        sighting = finding.sighting
        first_in_file.setdefault(sighting.file, finding)
        if (sighting.seconds_after(first_by_clock.setdefault(sighting.clock, finding).sighting) or 0) < 0:
            first_by_clock[sighting.clock] = finding

    def is_consequence(finding: Finding, first: Finding) -> bool:
        if finding.cause is first.cause or not finding.sighting.follows(first.sighting):
            return False
        if finding.cause is Cause.PROCESS_KILLED and first.cause is Cause.APPLICATION_ERROR:
            # A launcher reports a death only after the survivors have tripped over it.
            return finding.rank is None or first.rank in (None, finding.rank)
        if first.cause in _WAITING and finding.rank in failure.timed_out:
            return finding.cause is not Cause.GPU_FAULT
        return finding.cause not in _EXPLAINED_BY.get(first.cause, ())

    return [
        finding
        for finding in decisive
        if not is_consequence(finding, first_in_file[finding.sighting.file])
        and not is_consequence(finding, first_by_clock[finding.sighting.clock])
    ]


def _earlier_trouble(failure: Failure, root: Finding, symptoms: list[Finding]) -> list[Finding]:
    """A timeout or a cancellation that comes after NCCL has already failed is not the cause."""
    causes = [Cause.NETWORK_ERROR, Cause.NCCL_ERROR]
    if root.cause is Cause.TERMINATED:
        causes += [Cause.COLLECTIVE_TIMEOUT, Cause.RENDEZVOUS_FAILURE]
    elif all(known.event.group_rank is None for known in failure.timeouts):
        return []  # gloo's ranks print their timeouts and their lost peers in any order
    for cause in causes:
        earlier = [
            symptom
            for symptom in symptoms
            if symptom.cause is cause
            and (symptom.severity is Severity.ERROR or cause is Cause.COLLECTIVE_TIMEOUT)
            and root.sighting.follows(symptom.sighting)
        ]
        if earlier:
            return earlier
    return []


def _at_fault(failure: Failure, roots: list[Finding]) -> tuple[int, ...]:
    own = [root for root in roots if root.role is Role.ORIGIN and root.severity > Severity.HINT]
    if roots[0].cause is Cause.HOST_OOM and not own:
        own = [f for f in failure.findings if f.cause is Cause.PROCESS_KILLED and f.role is Role.ORIGIN]
    if not own:
        return ()
    # Ranks that fail differently from the first may only be reacting to it.
    ranked = [root for root in own if root.rank is not None]
    alike = ranked[0].summary if ranked and ranked[0].is_exit else own[0].summary
    ranks = {root.rank for root in ranked if root.summary == alike or root.cause is Cause.CUDA_OOM} - {None}
    if not ranks:
        return _only_death(failure)
    everyone = max(failure.log.world_size or 0, failure.local_size or 0)
    if own[0].cause in (Cause.APPLICATION_ERROR, Cause.PROCESS_KILLED):
        everyone = everyone or len(failure.log.ranks())
    # What every rank does is a fault of the job, not of a rank.
    return () if len(ranks) >= everyone >= 2 else tuple(sorted(rank for rank in ranks if rank is not None))


def _only_death(failure: Failure) -> tuple[int, ...]:
    """An error with no prefix belongs to the one worker that the launcher found dead."""
    deaths = [
        finding
        for finding in failure.findings
        if isinstance(event := finding.sighting.event, Exit)
        and finding.cause not in (Cause.UNKNOWN, Cause.TERMINATED)
        and event.local_rank is not None
    ]
    printed_once = sum(episode.unranked_errors for episode in failure.episodes) <= 1
    if len(deaths) != 1 or not printed_once or deaths[0].rank is None or deaths[0].rank in failure.victims:
        return ()
    return (deaths[0].rank,)


def _votes(roots: list[Finding]) -> Counter[int]:
    pairs = {(root.rank, rank) for root in roots if isinstance(e := root.sighting.event, Fault) for rank in e.blames}
    return Counter(rank for _, rank in pairs)


def _agree(roots: list[Finding]) -> bool:
    return len(_votes(roots)) == 1


def _outvoted(roots: list[Finding]) -> tuple[int, ...]:
    """Each rank names the first that differs from itself, so the odd one is named by all the others."""
    votes = _votes(roots).most_common(2)
    return (votes[0][0],) if votes and votes[0][1] >= 2 and (len(votes) == 1 or votes[1][1] == 1) else ()


def _describe(failure: Failure, findings: list[Finding], quote: bool) -> list[Evidence]:
    evidence = []
    has_better = any(finding.cause is not Cause.UNKNOWN for finding in failure.findings)
    for summary, alike in failure.by_summary(findings).items():
        event = alike[0].sighting.event
        if not isinstance(event, Fault | Exit) and failure.timeouts:
            continue
        if isinstance(event, Fault) and event.cause is Cause.UNKNOWN and has_better:
            continue
        ranks = {finding.rank for finding in alike if finding.rank is not None}
        text = f"{name_ranks(ranks)}: {summary}" if ranks else summary
        if quote and isinstance(event, Fault) and event.message:
            text += f": {without_secrets(event.message)}"
        evidence.append(Evidence.at(alike[0].sighting, text))
    return evidence
