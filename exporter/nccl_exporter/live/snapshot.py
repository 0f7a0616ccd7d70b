"""What the node looks like at one moment. Immutable, so any thread may read it. Times are Unix time."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from nccl_exporter.blame import JobEvidence, Sign, Verdict
from nccl_exporter.events.base import Instant, JobKey
from nccl_exporter.events.hardware import Breakdown, PortReading
from nccl_exporter.events.logs import Cause, Link
from nccl_exporter.events.positions import Position, Wait
from nccl_exporter.events.probe import Frame, Group, RecorderTrouble
from nccl_exporter.events.ranks import Basis, FaultOf, RankState, StackRequest
from nccl_exporter.events.schedulers import Allocation
from nccl_exporter.state.gpus import GpuView
from nccl_exporter.state.health import HealthView
from nccl_exporter.state.latency import Histogram
from nccl_exporter.state.training import TrainingView


class RankView(Struct, frozen=True, kw_only=True):
    """A rank whose process or probe is, or was, in sight."""

    rank: int
    state: RankState
    basis: Basis
    signs: frozenset[Sign]  # none while it makes progress
    quiet_since: float | None  # while it has signs
    started: float
    pid: int | None = None
    local_rank: int | None = None
    pod: str = ""
    allocation: Allocation | None = None
    gpu_uuid: str = ""
    backend: str = ""
    last_progress: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    communication_seconds: float | None = None
    communication_share: float | None = None  # of its last minute or two
    groups: tuple[Group, ...] = ()
    waits: tuple[Wait, ...] = ()  # while it is waiting
    main_thread_waits: bool = False
    fault: FaultOf = FaultOf.JOB
    frame: str = ""
    frames: tuple[Frame, ...] = ()
    worker_frames: tuple[Frame, ...] = ()  # of the DataLoader worker that it waits for
    native_frames: tuple[Frame, ...] = ()
    notes: tuple[str, ...] = ()  # why its probe gives less than it might
    torch: str = ""  # its version, by the probe
    recorder_trouble: RecorderTrouble | None = None
    hides_starts: bool = False  # timing would not tell whether its GPU has started an operation


class LogView(Struct, frozen=True, kw_only=True):
    ranks: frozenset[int] = frozenset()
    world_size: int | None = None
    timeouts: Mapping[int | None, int] = {}
    positions: Mapping[tuple[int, str], Position] = {}  # by rank and group
    exit_codes: Mapping[int, int] = {}
    last_timeout_at: float | None = None
    cause: Cause | None = None
    failed_at: float | None = None
    suspects: tuple[int, ...] = ()
    failed_links: tuple[Link, ...] = ()


class StallCause(StrEnum):
    """Of several suspects' states, the first here is the cause."""

    EXITED = "exited"
    UNRESPONSIVE = "unresponsive"
    STUCK = "stuck"
    BUSY = "busy"
    MISMATCH = "mismatch"
    CYCLE = "cycle"
    UNKNOWN = "unknown"
    GPU_NOT_STARTED = "gpu_not_started"
    LEFT_BEHIND = "left_behind"
    HARDWARE = "hardware"
    STARTING = "starting"


class Blindness(StrEnum):
    NO_RANKS = "no_ranks"
    NO_RANK_NUMBERS = "no_rank_numbers"
    NO_LOG = "no_log"
    NO_STEPS = "no_steps"
    NO_STACKS = "no_stacks"


class Stall(Struct, frozen=True, kw_only=True):
    """Exists while a rank on this node waits, or this node's own evidence names one."""

    since: float
    cause: StallCause
    verdict: Verdict  # on what this node alone can see
    timeout: float | None = None

    @property
    def suspects(self) -> tuple[int, ...]:
        return self.verdict.suspects


class JobView(Struct, frozen=True, kw_only=True):
    key: JobKey
    slurm_id: str  # by its ranks' own word
    ranks: tuple[RankView, ...]
    world_size: int | None
    restarts: int
    threshold: float
    paging: bool
    halted: frozenset[int]  # with no alibi. Of ranks that have ended, only the first.
    evidence: JobEvidence | None  # while any rank here has signs
    stall: Stall | None
    log: LogView
    mixes_worlds: bool
    blindness: Blindness | None
    # These two hold only where none of its ranks has been seen here.
    only_quotes: bool
    only_replays: bool
    log_pod: str
    training: TrainingView
    stepped_at: float | None
    transports: tuple[str, ...]
    durations: Mapping[tuple[str, str, str], Histogram]
    bus_bandwidth: Mapping[tuple[str, str], float]

    @property
    def unreadable_recorders(self) -> list[tuple[str, RecorderTrouble]]:
        """The version of PyTorch and the reason, for each kind of trouble that its live ranks' probes have."""
        live = (rank for rank in self.ranks if rank.ended is None)
        return sorted({(rank.torch, rank.recorder_trouble) for rank in live if rank.recorder_trouble})


class Snapshot(Struct, frozen=True, kw_only=True):
    node: str
    at: Instant
    jobs: tuple[JobView, ...]
    gpus: GpuView
    ports: tuple[PortReading, ...] | None
    breakdowns: tuple[Breakdown, ...] = ()
    health: HealthView
    stalled_gpu_seconds: Mapping[tuple[str, StallCause], float]  # by namespace and cause
    # What the sources should look at more closely.
    quiet_ranks: Mapping[str, int | None] = {}
    stack_requests: tuple[StackRequest, ...] = ()
