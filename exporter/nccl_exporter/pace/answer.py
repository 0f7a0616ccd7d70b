"""What `explain` says of a job."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

from nccl_exporter.events.pace import Activity
from nccl_exporter.pace.peers import Peers


class Slowness(StrEnum):
    NONE = "none"
    RANK = "rank"
    STAGE = "stage"
    TURNS = "turns"
    ALL = "all"
    UNKNOWN = "unknown"


class Doubt(StrEnum):
    """Why the cause is not known."""

    NOT_MEASURED = "not_measured"
    TOO_EARLY = "too_early"
    OUT_OF_SIGHT = "out_of_sight"
    NO_TIMING = "no_timing"
    NO_STEPS = "no_steps"
    MIXED = "mixed"


class Place(Struct, frozen=True):
    """Where the lost time goes."""

    activity: Activity
    line: str
    share: float  # of the time
    usual_share: float  # among peers, or else before
    is_against_peers: bool = False
    worker_line: str = ""


class Pace(Struct, frozen=True, kw_only=True):
    cause: Slowness
    slowdown: float = 1.0
    ranks: tuple[int, ...] = ()
    place: Place | None = None  # None where the host does not differ, so that in a GPU job the GPU does
    doubt: Doubt | None = None
    stage: int | None = None
    heavier: float = 0  # by what ratio those ranks' own time exceeds the others'
    peers: tuple[int, ...] = ()  # that they were compared with
    # Where only part of the job is in sight: ranks whose own time has grown. They are not accused.
    grown: tuple[int, ...] = ()
    # Ranks that are late only because their DataLoaders are the slowest of many slow ones.
    spared: tuple[int, ...] = ()
    syncing: tuple[int, ...] = ()  # ranks that would look late only because they wait for their own GPUs
    data_share: float = 0  # of the ranks' time, on average
    sees_steps: bool = False  # otherwise a step is one collective or transfer
    sees_gpus: bool = True  # otherwise a GPU that has always been slow would be missed
    step_seconds: float | None = None
    past_step_seconds: float | None = None  # only if it was quicker
    since: float | None = None
    # The step's time over its past, or 1 where a healthy job would slow down too, as for a checkpoint.
    lasting_slowdown: float | None = None
    latencies: tuple[float, float] | None = None  # of a collective, before and now
    groups: Sequence[Peers] = ()
    own_shares: Mapping[int, float] = {}  # of each rank's time

    @property
    def is_slow(self) -> bool:
        return self.slowdown > 1

    @property
    def frame(self) -> str | None:
        return (self.place.worker_line or self.place.line or None) if self.place else None
