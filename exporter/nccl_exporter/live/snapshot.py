"""What the node looks like at one moment. Immutable, so any thread may read it. Times are Unix time."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from nccl_exporter.blame import JobEvidence, RankEvidence, Status, Verdict
from nccl_exporter.blame.evidence import LoggedFailure
from nccl_exporter.events.base import Instant, JobKey
from nccl_exporter.events.hardware import PortReading
from nccl_exporter.events.logs import Link
from nccl_exporter.events.positions import Position
from nccl_exporter.events.probe import RecorderTrouble
from nccl_exporter.events.ranks import StackRequest
from nccl_exporter.goodput.table import Claims
from nccl_exporter.pace import Pace
from nccl_exporter.state.gpus import GpuView
from nccl_exporter.state.health import HealthView
from nccl_exporter.state.latency import Histogram
from nccl_exporter.state.training import TrainingView


class LogView(Struct, frozen=True, kw_only=True):
    ranks: frozenset[int] = frozenset()
    world_size: int | None = None
    timeouts: Mapping[int | None, int] = {}
    positions: Mapping[tuple[int, str], Position] = {}  # by rank and group
    exit_codes: Mapping[int, int] = {}
    last_timeout_at: float | None = None
    failed_at: float | None = None  # of its last error, even one that was survived
    failure: LoggedFailure | None = None
    failed_links: tuple[Link, ...] = ()


class Blindness(StrEnum):
    NO_RANKS = "no_ranks"
    NO_RANK_NUMBERS = "no_rank_numbers"
    NO_LOG = "no_log"
    NO_STEPS = "no_steps"
    NO_STACKS = "no_stacks"


class JobView(Struct, frozen=True, kw_only=True):
    """A job's evidence and verdict, by this node alone, and the figures that are only exported."""

    key: JobKey
    slurm_id: str  # by its ranks' own word
    evidence: JobEvidence
    verdict: Verdict
    pace: Pace
    restarts: int
    threshold: float
    paging: bool
    bad_settings: tuple[str, ...]  # in words: variables of the job that cannot be read
    was_interrupted: bool
    owner: str
    queue: str
    log: LogView
    blindness: Blindness | None
    # These two hold only where none of its ranks has been seen here.
    only_quotes: bool
    only_replays: bool
    log_pod: str
    training: TrainingView
    transports: tuple[str, ...]
    durations: Mapping[tuple[str, str, str], Histogram]
    bus_bandwidth: Mapping[tuple[str, str], float]
    claims: Claims = Claims()
    is_abridged: bool = False  # its optional series are left out, as the node is over its budget

    @property
    def ranks(self) -> tuple[RankEvidence, ...]:
        return self.evidence.ranks

    @property
    def is_stalled(self) -> bool:
        """Also while ranks still wait in a job that is being ended, so that its page and its incident stay open."""
        return self.verdict.status is Status.STALLED or (self.evidence.waiting > 0 and not self.verdict.excuse)

    @property
    def waiters(self) -> list[RankEvidence]:
        return self.evidence.select(self.verdict.waiters)

    @property
    def stalled_since(self) -> float:
        """Of a job that is stalled."""
        return min(rank.still_since for rank in self.waiters or self.ranks)

    @property
    def unreadable_recorders(self) -> list[tuple[str, RecorderTrouble]]:
        """The version of PyTorch and the reason, for each kind of trouble that its live ranks' probes have."""
        live = (rank for rank in self.ranks if not rank.exit)
        return sorted({(rank.torch, rank.recorder_trouble) for rank in live if rank.recorder_trouble})


class Snapshot(Struct, frozen=True, kw_only=True):
    node: str
    at: Instant
    jobs: tuple[JobView, ...]
    gpus: GpuView
    ports: tuple[PortReading, ...] | None
    health: HealthView
    stalled_gpu_seconds: Mapping[tuple[str, str], float]  # by namespace and cause
    # What the sources should look at more closely.
    quiet_ranks: Mapping[str, int | None] = {}
    stack_requests: tuple[StackRequest, ...] = ()
