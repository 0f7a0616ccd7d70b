"""What a training log can say."""

from enum import StrEnum

from msgspec import Struct


class Cause(StrEnum):
    NONE = "none"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    COLLECTIVE_MISMATCH = "collective_mismatch"
    WATCHDOG_HANG = "watchdog_hang"
    CUDA_OOM = "cuda_oom"
    HOST_OOM = "host_oom"
    CUDA_ERROR = "cuda_error"
    GPU_FAULT = "gpu_fault"
    NETWORK_ERROR = "network_error"
    NCCL_ERROR = "nccl_error"
    RENDEZVOUS_FAILURE = "rendezvous_failure"
    PROCESS_KILLED = "process_killed"
    TERMINATED = "terminated"
    APPLICATION_ERROR = "application_error"
    UNKNOWN = "unknown"


class LogEvent(Struct, frozen=True, kw_only=True):
    line: int = 0  # from 1; 0 where lines are not counted
    time: float | None = None  # Unix time by the line itself, or by the nearest dated line before it
    rank: int | None = None  # global
    local_rank: int | None = None


class Timeout(LogEvent, frozen=True, kw_only=True):
    """A rank gave up waiting. Gloo names no operation."""

    group: str | None = None
    group_rank: int | None = None
    seq: int | None = None
    op: str | None = None
    timeout_ms: int | None = None


class SeqNums(LogEvent, frozen=True, kw_only=True):
    group: str | None = None
    group_rank: int | None = None
    last_enqueued: int | None = None
    last_completed: int | None = None


class Progress(LogEvent, frozen=True, kw_only=True):
    step: int | None = None
    total: int | None = None
    step_seconds: float | None = None
    loss: float | None = None
    throughput: float | None = None
    throughput_unit: str | None = None  # from a fixed set


class NonFiniteLoss(LogEvent, frozen=True, kw_only=True):
    pass


class Exit(LogEvent, frozen=True, kw_only=True):
    """A launcher reports that a worker ended. A negative code is a signal."""

    code: int


class Transport(LogEvent, frozen=True, kw_only=True):
    """The network that NCCL chose."""

    name: str  # "ib", "socket", "efa" or "other"


class CollectiveTimed(LogEvent, frozen=True, kw_only=True):
    """One finished operation, as NCCL Inspector measured it."""

    op: str  # as `collectives.op_label` spells it
    size_bytes: int
    seconds: float
    bus_bytes_per_second: float | None = None
