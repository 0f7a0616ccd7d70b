"""XLA and JAX: the coordination service, the rendezvous of collectives, and the runtime's statuses."""

from functools import partial

from nccl_exporter.events import summaries
from nccl_exporter.events.logs import Cause, Role, Severity
from nccl_exporter.parsers.patterns.rules import fault

_xla = partial(fault, role=Role.WITNESS, from_trainer=True)
_late = partial(_xla, cause=Cause.RENDEZVOUS_FAILURE, summary="not every JAX process joined in time")
_waited = partial(_xla, cause=Cause.COLLECTIVE_TIMEOUT)
_lost = partial(_xla, cause=Cause.PROCESS_KILLED, severity=Severity.FATAL, summary=summaries.JAX_LOST)

RULES = (
    _late("GetKeyValue() timed out with key"),
    _late("Barrier timed out. ", then=r"(?:Barrier_id|Id): \S{0,40}(?:Connect|Init|egister)"),
    _waited("Barrier timed out. ", then="Barrier_id|Id: ", summary="a JAX barrier timed out"),
    _waited(
        "Exiting to ensure a consistent program state", severity=Severity.FATAL, summary="an XLA collective timed out"
    ),
    _lost(" heartbeat timeout. This indicates"),
    _lost("Terminating process because the ", then="JAX distributed service|coordinator", role=Role.VICTIM),
    _xla(
        "RESOURCE_EXHAUSTED: ",
        then="Out of memory|Failed to allocate",
        cause=Cause.CUDA_OOM,
        role=Role.ORIGIN,
        summary=summaries.NO_GPU_MEMORY,
    ),
    # The allocator asks again for less.
    _xla(
        " from device: CUDA_ERROR_OUT_OF_MEMORY",
        cause=Cause.CUDA_OOM,
        severity=Severity.HINT,
        summary="XLA could not reserve GPU memory",
    ),
    _xla(
        "CUDA_ERROR_",
        then="(?P<name>ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|LAUNCH_FAILED): ",
        cause=Cause.CUDA_ERROR,
        summary="CUDA error: {name}",
    ),
    _xla("NCCL operation nccl", then=r".{1,300} failed: ", cause=Cause.NCCL_ERROR, summary="an NCCL call failed"),
    _xla(
        "Execution of replica ",
        then=r"\d{1,7} failed: ",
        cause=Cause.UNKNOWN,
        role=Role.VICTIM,
        summary="an XLA program failed",
    ),
)
