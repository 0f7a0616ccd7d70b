"""Tells the root cause of a failure from its consequences.

The first real fault is the cause, and what follows it is a consequence, unless it explains the first: an OOM kill
reported after the death that it caused, for example. What victims print decides only when nothing else does.
"""

from nccl_exporter.events.logs import Cause, Clock, Role, Severity
from nccl_exporter.postmortem.failure import Failure, Finding

WAITING = (Cause.COLLECTIVE_TIMEOUT, Cause.WATCHDOG_HANG)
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
    Cause.NETWORK_ERROR: _DEVICE,
    Cause.NCCL_ERROR: _LOCAL | {Cause.NETWORK_ERROR},
    Cause.RENDEZVOUS_FAILURE: _DEVICE,
    Cause.COLLECTIVE_TIMEOUT: _DEVICE,
    Cause.WATCHDOG_HANG: _DEVICE,
    Cause.TERMINATED: {Cause.HOST_OOM},
}


def find_roots(failure: Failure) -> list[Finding]:
    """The findings of the root cause, earliest first. Empty if there are only hints."""
    errors = [finding for finding in failure.findings if finding.severity > Severity.HINT]
    symptoms = [finding for finding in errors if finding.role is Role.VICTIM]
    decisive = _without_echoes([finding for finding in errors if finding.role is not Role.VICTIM], symptoms)
    decisive = [finding for finding in decisive if not _outlived(failure, finding)]
    if candidates := _without_consequences(failure, decisive) or decisive:
        roots = _foremost(candidates, _PRIORITY)
        return _from_symptoms(_earlier_trouble(failure, roots[0], symptoms)) or roots
    hints = [finding for finding in failure.findings if finding.role is not Role.VICTIM and not finding.severity]
    if errors and hints and not any(map(_is_telling, symptoms)):
        return hints[-1:]
    return _from_symptoms(symptoms or errors)


def _foremost(findings: list[Finding], priority: tuple[Cause, ...]) -> list[Finding]:
    causes = {finding.cause for finding in findings}
    cause = next((cause for cause in (*priority, *_PRIORITY) if cause in causes), None)
    return [finding for finding in findings if finding.cause is cause]


def _from_symptoms(symptoms: list[Finding]) -> list[Finding]:
    return _foremost(list(filter(_is_telling, symptoms)) or symptoms, _VICTIM_PRIORITY)


def _is_telling(symptom: Finding) -> bool:
    """An exit code says only that the process ended."""
    return not symptom.is_exit and symptom.cause is not Cause.UNKNOWN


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
        if first.cause in WAITING and finding.rank in failure.timed_out:
            return finding.cause is not Cause.GPU_FAULT
        return finding.cause not in _EXPLAINED_BY.get(first.cause, ())

    return [
        finding
        for finding in decisive
        if not is_consequence(finding, first_in_file[finding.sighting.file])
        and not is_consequence(finding, first_by_clock[finding.sighting.clock])
    ]


def _earlier_trouble(failure: Failure, root: Finding, symptoms: list[Finding]) -> list[Finding]:
    """A timeout or a cancellation that comes after the job has already failed is not the cause."""
    if root.cause is Cause.TERMINATED:
        relevant = [symptom for symptom in symptoms if symptom.cause not in (Cause.UNKNOWN, Cause.TERMINATED)]
    # Gloo's ranks print their timeouts and their lost peers in any order.
    elif root.cause in WAITING and any(known.event.group_rank is not None for known in failure.timeouts):
        causes = Cause.NETWORK_ERROR, Cause.NCCL_ERROR
        relevant = [symptom for symptom in symptoms if symptom.cause in causes and symptom.severity is Severity.ERROR]
    else:
        return []
    return [symptom for symptom in relevant if root.sighting.follows(symptom.sighting)]
