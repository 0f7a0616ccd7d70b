"""Whether a stall or a failure looks like the job's fault or the infrastructure's."""

from collections.abc import Iterable

from nccl_exporter.blame.causes import CAUSES, DOUBTFUL
from nccl_exporter.blame.evidence import JobEvidence, LoggedFailure, RankEvidence, Sign
from nccl_exporter.blame.failures import current_failures
from nccl_exporter.blame.hardware import timely_breakdowns
from nccl_exporter.blame.kinds import Kind
from nccl_exporter.blame.suspicion import Suspicion
from nccl_exporter.events.ranks import FaultOf, RankState


def fault_of_rank(rank: RankEvidence, failures: Iterable[LoggedFailure]) -> FaultOf:
    """Whose fault it is, should this rank hold the job up. Its node exports this for the page."""
    logged = {CAUSES[failure.cause].fault for failure in failures if rank.rank in failure.suspects}
    if rank.has_hardware_trouble or FaultOf.INFRASTRUCTURE in logged:
        return FaultOf.INFRASTRUCTURE
    # A watchdog with nothing pending asks the driver nothing, so a blocked driver then shows only as a stuck host.
    if rank.state is RankState.STUCK and not rank.is_clear_of_driver:
        return FaultOf.UNKNOWN
    # A GPU stops for a bad kernel as well as for a fault of its own.
    return FaultOf.UNKNOWN if rank.signs & {Sign.UNSTARTED, Sign.UNWATCHED} else FaultOf.JOB


def fault_of_stall(job: JobEvidence, kind: Kind, found: Suspicion) -> FaultOf:
    if kind.row.fault is FaultOf.JOB:
        return FaultOf.JOB
    if not found.suspects:
        return FaultOf.INFRASTRUCTURE if timely_breakdowns(job) else FaultOf.UNKNOWN
    failures = current_failures(job)
    faults = {fault_of_rank(rank, failures) for rank in job.select(found.suspects)}
    if found.broken_node or FaultOf.INFRASTRUCTURE in faults:
        return FaultOf.INFRASTRUCTURE
    return kind.row.fault or (FaultOf.JOB if faults == {FaultOf.JOB} else FaultOf.UNKNOWN)


def fault_of_failure(found: Suspicion) -> FaultOf:
    if found.broken_node:
        return FaultOf.INFRASTRUCTURE
    # A lost peer or an exit code may be all that is left of any fault.
    return FaultOf.UNKNOWN if found.cause in DOUBTFUL and not found.suspects else CAUSES[found.cause].fault
