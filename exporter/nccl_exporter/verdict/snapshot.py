"""What the node looks like at one moment. Immutable, so any thread may read it. Times are Unix time."""

from collections.abc import Mapping

from msgspec import Struct

from nccl_exporter.events.base import Instant, JobKey
from nccl_exporter.events.probe import Frame, Group, Pending
from nccl_exporter.events.ranks import RankState, StackRequest
from nccl_exporter.state.gpus import GpuView
from nccl_exporter.state.health import HealthView
from nccl_exporter.state.latency import Histogram
from nccl_exporter.state.training import TrainingView


class RankView(Struct, frozen=True, kw_only=True):
    """A rank whose process or probe is, or was, in sight."""

    rank: int
    state: RankState
    basis: str  # "probe" where it has sequence numbers, else "passive"
    halted: bool  # halted, and with no alibi
    started: float
    pid: int | None = None
    local_rank: int | None = None
    pod: str = ""
    gpu_uuid: str = ""
    backend: str = ""
    last_progress: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    communication_seconds: float | None = None
    groups: tuple[Group, ...] = ()
    pending: tuple[Pending, ...] = ()  # while it is waiting
    fault: str = "job"
    frame: str = ""
    frames: tuple[Frame, ...] = ()
    native_frames: tuple[Frame, ...] = ()
    notes: tuple[str, ...] = ()  # why its probe gives less than it might


class LoggedSeqNums(Struct, frozen=True):
    rank: int
    group: str
    enqueued: int | None
    completed: int | None


class LogView(Struct, frozen=True, kw_only=True):
    ranks: frozenset[int] = frozenset()
    world_size: int | None = None
    timeouts: Mapping[int | None, int] = {}
    seqnums: tuple[LoggedSeqNums, ...] = ()
    exit_codes: Mapping[int, int] = {}
    last_timeout_at: float | None = None
    cause: str | None = None
    failed_at: float | None = None
    suspects: tuple[int, ...] = ()


class Stall(Struct, frozen=True, kw_only=True):
    """Exists while a rank on this node waits."""

    since: float
    cause: str  # a suspect's state, "mismatch", "cycle" or "unknown"
    suspects: tuple[int, ...] = ()
    involved: tuple[int, ...] = ()  # in a mismatch or a cycle
    timeout: float | None = None


class JobView(Struct, frozen=True, kw_only=True):
    key: JobKey
    ranks: tuple[RankView, ...]
    world_size: int | None
    restarts: int
    threshold: float
    paging: bool
    stall: Stall | None
    log: LogView
    log_pod: str
    training: TrainingView
    transports: tuple[str, ...]
    durations: Mapping[tuple[str, str, str], Histogram]
    bus_bandwidth: Mapping[tuple[str, str], float]


class Snapshot(Struct, frozen=True, kw_only=True):
    node: str
    at: Instant
    jobs: tuple[JobView, ...]
    gpus: GpuView
    health: HealthView
    stalled_gpu_seconds: Mapping[tuple[str, str], float]  # by namespace and cause
    # What the sources should look at more closely.
    quiet_ranks: frozenset[str] = frozenset()
    stack_requests: tuple[StackRequest, ...] = ()
