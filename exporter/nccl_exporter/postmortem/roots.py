"""Finds the lines of a failure's root cause, by the ordering in blame/causes.py and by what only lines can show."""

from nccl_exporter.blame.causes import CAUSES, LOST_CONTACT, TIMEOUTS, likeliest
from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Clock, Role, Severity, Trait
from nccl_exporter.postmortem.failure import Failure, Finding

_BARE_TIMEOUT = summaries.RAISED + "TimeoutError"


def find_roots(failure: Failure) -> list[Finding]:
    """The findings of the root cause, earliest first. Empty if there are only hints."""
    errors = [finding for finding in failure.findings if finding.severity > Severity.HINT]
    symptoms = [finding for finding in errors if finding.role is Role.VICTIM]
    decisive = _without_echoes([finding for finding in errors if finding.role is not Role.VICTIM], symptoms)
    decisive = [finding for finding in decisive if not _outlived(failure, finding)]
    if any(finding.cause in TIMEOUTS for finding in decisive):
        decisive = [finding for finding in decisive if finding.summary != _BARE_TIMEOUT]
    if candidates := _without_consequences(failure, decisive) or decisive:
        roots = _foremost(candidates)
        return _from_symptoms(_earlier_trouble(failure, roots[0], symptoms)) or roots
    hints = [finding for finding in failure.findings if finding.role is not Role.VICTIM and not finding.severity]
    if errors and hints and not any(map(_is_telling, symptoms)):
        return hints[-1:]
    # NCCL found no other network, and PyTorch says only that a call failed.
    no_network = [hint for hint in hints if hint.has(Trait.HAS_FALLBACK)]
    if no_network and all(symptom.cause is Cause.NCCL_ERROR for symptom in filter(_is_telling, symptoms)) and errors:
        return no_network[:1]
    return _from_symptoms(symptoms or errors)


def _foremost(findings: list[Finding], *, of_victims: bool = False) -> list[Finding]:
    cause = likeliest({finding.cause for finding in findings}, of_victims=of_victims)
    return [finding for finding in findings if finding.cause is cause]


def _from_symptoms(symptoms: list[Finding]) -> list[Finding]:
    return _foremost(list(filter(_is_telling, symptoms)) or symptoms, of_victims=True)


def _is_telling(symptom: Finding) -> bool:
    """Whether it says more than that a process ended."""
    return not symptom.is_exit and symptom.cause is not Cause.UNKNOWN


def _without_echoes(decisive: list[Finding], symptoms: list[Finding]) -> list[Finding]:
    """Less the exceptions that a framework raises when it catches a lost peer or a dead worker."""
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
    """Whether it is the crash of a rank that timed out, and so was alive and waiting first."""
    if finding.has(Trait.SEEN_TO_DIE):
        return finding.rank in failure.victims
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
        if first.cause in TIMEOUTS and finding.rank in failure.timed_out:
            return finding.cause is not Cause.GPU_FAULT
        return finding.cause not in CAUSES[first.cause].explained_by

    return [
        finding
        for finding in decisive
        if not is_consequence(finding, first_in_file[finding.sighting.file])
        and not is_consequence(finding, first_by_clock[finding.sighting.clock])
    ]


def _earlier_trouble(failure: Failure, root: Finding, symptoms: list[Finding]) -> list[Finding]:
    """The symptoms which show that the job had failed before this timeout or cancellation."""
    if root.cause is Cause.TERMINATED:
        relevant = [symptom for symptom in symptoms if symptom.cause not in (Cause.UNKNOWN, Cause.TERMINATED)]
    # Gloo's ranks print their timeouts and their lost peers in any order.
    elif root.cause in TIMEOUTS and any(known.event.group_rank is not None for known in failure.timeouts):
        relevant = [each for each in symptoms if each.cause in LOST_CONTACT and each.severity is Severity.ERROR]
    else:
        return []
    return [symptom for symptom in relevant if root.sighting.follows(symptom.sighting)]
