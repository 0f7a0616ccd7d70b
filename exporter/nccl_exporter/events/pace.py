"""What a probe measures of its rank's pace. It is part of the probe's record, `/evidence` and the bundle."""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from nccl_exporter.events.probe import Count, Frame, RankNumber, Seconds, Text

Share = Annotated[float, Meta(ge=0, le=1)]
Duration = Annotated[float, Meta(ge=1e-9, le=1e9)]
S = TypeVar("S")
T = TypeVar("T")


class Activity(StrEnum):
    DATA = "data"  # in a DataLoader
    INPUT = "input"  # it waits for a queue, socket, pipe or the like
    FEEDING = "feeding"  # the same, in code that hands the input on to other ranks
    CHECKPOINT = "checkpoint"
    COMPILE = "compile"
    EVALUATION = "evaluation"
    GC = "gc"
    COMMUNICATION = "communication"
    CALL = "call"  # in a GPU job, a call that may be waiting for the GPU, and so for another rank
    OTHER = "other"

    @property
    def label(self) -> str:
        """The coarser name that metrics and JSON give."""
        return _LABELS.get(self, self.value)


_LABELS = {Activity.INPUT: "data", Activity.FEEDING: "data", Activity.EVALUATION: "other", Activity.CALL: "other"}
ACTIVITY_LABELS = tuple(dict.fromkeys(activity.label for activity in Activity))
_ACTIVITIES = {activity.value: activity for activity in Activity}


def activity_named(name: str) -> Activity:
    """One that a later release has added is not known to be the rank's own time."""
    return _ACTIVITIES.get(name, Activity.CALL)


class Spot(Struct, frozen=True, gc=False, cache_hash=True):
    """Somewhere that the training thread was found."""

    activity: Activity
    line: str = ""  # the one to look at first
    stack: tuple[str, ...] = ()  # the outermost first


class OwnTime(Struct, frozen=True, array_like=True, gc=False):
    """The host's time outside communication in one step, by the even samples and by the odd ones."""

    step: Count
    even: Seconds
    odd: Seconds
    garbage: Seconds = 0  # of both


class Period(Struct, Generic[S], frozen=True, kw_only=True, gc=False):
    """A stretch of whole steps, less those that were interrupted. A step is a call where the rank has no `steps`."""

    seconds: Seconds
    step: Duration  # the mean
    quick_step: Duration  # a quarter of the time, steps were quicker than this
    calls: Seconds = 0  # collectives and transfers in a step
    samples: Count = 0
    spots: Annotated[tuple[S, ...], Meta(max_length=64)] = ()
    shares: Annotated[tuple[Share, ...], Meta(max_length=64)] = ()  # of the time, for each spot
    own_times: Annotated[tuple[OwnTime, ...], Meta(max_length=64)] = ()
    workers_busy: Share | None = None  # of the time, on average over its DataLoader's workers
    recorded_share: Share | None = None  # of the time, with an operation running (with timing) or unfinished
    # With timing: how long the operations of a step ran on the GPU, by step and on average.
    gpu_waits: Annotated[tuple[tuple[Count, Seconds], ...], Meta(max_length=64)] = ()
    gpu_wait: Seconds | None = None

    def __post_init__(self) -> None:
        if len(self.spots) != len(self.shares):
            raise ValueError("a profile has more spots than shares, or fewer")


class GpuFigures(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What can make one GPU slower than its peers."""

    megahertz: Count | None = None
    celsius: float | None = None
    throttled: Annotated[tuple[Text, ...], Meta(max_length=16)] = ()
    pcie_width: Count | None = None
    nvlinks_up: Count | None = None


class Measured(Struct, Generic[S], frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Times are monotonic in a probe's record, and Unix time in evidence."""

    steps: Count | None = None  # since its process began; None where no optimizer is seen to step
    on_gpu: bool = False
    timed: bool = False
    sends: bool = False  # it is in a pipeline
    stage: RankNumber | None = None
    partners: Annotated[tuple[RankNumber, ...], Meta(max_length=64)] = ()  # where its stage is not known
    recent: Period[S] | None = None
    best: Period[S] | None = None
    at_best_until: Seconds = 0
    noise: Seconds = 0  # the standard error of the recent step time, as a ratio
    history: Annotated[tuple[tuple[Seconds, Seconds], ...], Meta(max_length=256)] = ()  # times, and step times
    # The daemon adds these.
    gpu: GpuFigures | None = None
    worker_line: Text = ""  # where its DataLoader's workers were found most often

    def with_spots(self, convert: Callable[[S], T], **changes: Any) -> "Measured[T]":
        fields = {name: getattr(self, name) for name in Measured.__struct_fields__}
        for name in ("recent", "best"):
            if period := fields[name]:
                fields[name] = replace(period, spots=tuple(map(convert, period.spots)))
        return Measured(**fields | changes)


RankPace = Measured[Spot]
# An activity, and a stack as places in the record's `frames`, the innermost first.
ProbeSpot = tuple[Text, Annotated[tuple[Count, ...], Meta(max_length=32)]]


class ProbePace(Measured[ProbeSpot], frozen=True, kw_only=True):
    frames: Annotated[tuple[Frame, ...], Meta(max_length=2048)] = ()
