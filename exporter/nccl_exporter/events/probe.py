"""The probe's wire format, version 1. Fields may be added; none may be removed or change its meaning.

Times are CLOCK_MONOTONIC, which the probe and the daemon share. The bounds are what the daemon accepts.
"""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import force_setattr

from nccl_exporter import limits

Text = Annotated[str, Meta(max_length=1024)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Counter = Annotated[int, Meta(ge=-1, le=2**62)]  # PyTorch's -1 means none yet
RankNumber = Annotated[int, Meta(ge=0, lt=2**24)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


def surely_moved_at(first_progress: float, last_progress: float) -> float:
    """A rank's group is of an earlier attempt if another began after this. Probes notice progress a little late."""
    return max(first_progress, last_progress - 3.0)


class RecorderTrouble(StrEnum):
    """Why a probe cannot read a recorder."""

    NO_RECORDER = "no_recorder"
    OLD_PYTORCH = "old_pytorch"
    UNSAFE = "unsafe"
    RECORDER_OFF = "recorder_off"
    UNKNOWN_SHAPE = "unknown_shape"
    PROBE_FAILED = "probe_failed"
    OTHER = "other"  # the probe gives no reason that this daemon knows


class Frame(Struct, frozen=True, array_like=True):
    file: Text
    function: Text
    line: Count

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})" if self.file or self.line else self.function


class Stack(Struct, frozen=True, kw_only=True):
    """The Python stack of the thread that trains, innermost frame first."""

    frames: Annotated[tuple[Frame, ...], Meta(max_length=128)] = ()
    thread: Count | None = None  # the kernel's number for it, in the rank's PID namespace; None for the main thread
    # Telling words on the innermost line (such as wait, sleep, recv, with), since a C call has no frame.
    words: Annotated[tuple[Text, ...], Meta(max_length=16)] = ()
    blocked: bool = False  # some thread is inside a collective, send, receive or store call
    interpreting: bool = False  # Python code is seen to run, so the thread is not inside one long call
    launching: bool = False  # a collective may have been begun, in a call that the frames do not give away
    thread_frames: Annotated[tuple[Frame, ...], Meta(max_length=128)] = ()  # of a thread of its own that it waits for
    waited: Seconds = 0  # at this line, in this pause
    longest_wait: Seconds = 0  # at this line, in a pause that ended


class Group(Struct, frozen=True, kw_only=True):
    """A process group that the rank belongs to. The numbers count collectives only."""

    name: Text  # the same on all members, and different between groups
    torch_name: Text
    size: Count
    enqueued: Counter | None = None
    completed: Counter | None = None

    def __post_init__(self) -> None:
        for name in ("enqueued", "completed"):
            if getattr(self, name) == -1:
                force_setattr(self, name, 0)


class Pending(Struct, frozen=True, kw_only=True):
    """An unfinished operation: the oldest collective of a group, or a send or receive."""

    op: Text
    group: Text | None = None
    group_title: Text = ""  # PyTorch's description of the group, and its members
    seq: Count | None = None
    peer: RankNumber | None = None
    batch_peers: Annotated[tuple[RankNumber, ...], Meta(max_length=64)] = ()  # several, not all of them late
    one_way: bool = False  # it is a single send or receive, and no batch that may hold both
    shape: Text | None = None
    timeout: Seconds | None = None
    started: bool | None = None  # on the GPU; known only with timing
    order: Count | None = None  # its place among the rank's calls in all groups
    frames: Annotated[tuple[Frame, ...], Meta(max_length=128)] | None = None  # of the earliest calls


class Timing(Struct, frozen=True, array_like=True):
    op: Text
    size_bytes: Count
    seconds: Seconds
    method: Literal["gpu_timing", "watchdog_poll", "host_poll"]


class Work(Struct, frozen=True, kw_only=True):
    """Running totals for a process and its descendants."""

    cpu_seconds: Seconds
    io_bytes: Count
    socket_bytes: Count = 0  # in bulk, while the rank was looked at


class Account(Struct, frozen=True, kw_only=True, gc=False):
    """Where the rank's time has gone since it made its present default group."""

    since: Seconds | None = None  # the end of its start-up
    until: Seconds = 0  # What came later is not decided yet.
    trained: Seconds = 0
    has_steps: bool = False  # of an optimizer
    has_finished: bool = False  # it destroyed its group, or came to the end of its program
    cause: Text = ""  # the claim to which the last sample went, if it was not training
    # By slot: the seconds of each `goodput.Claim`, and as `save` the number of saves.
    slots: Annotated[
        dict[Count, Annotated[dict[Text, Seconds], Meta(max_length=16)]],
        Meta(max_length=16),
    ] = {}


class ProbeRecord(Struct, frozen=True, kw_only=True):
    pid: Count  # in the rank's own PID namespace
    start_ticks: Count  # field 22 of /proc/PID/stat
    written: Seconds
    rank: RankNumber
    world_size: RankNumber
    env: Annotated[dict[Text, Text], Meta(max_length=32)] = {}
    rendezvous: Text | None = None
    ray: bool = False
    backend: Literal["nccl", "gloo", "other"] = "other"
    gpu_uuid: Text | None = None
    torch: Text = ""
    limit: Text | None = None  # why there are no sequence numbers
    trouble: Text | None = None  # a RecorderTrouble: of `limit`, or else of some other group's backend
    hides_starts: bool = False  # even with timing, its backend does not tell whether the GPU has started an operation
    notes: Annotated[tuple[Text, ...], Meta(max_length=8)] = ()  # what else it cannot give, and why
    off: Text | None = None  # why the probe has switched itself off
    # Of its present default group. A process may make one after another.
    joined: Seconds | None = None  # the last look before it had that group, if there was one
    has_rejoined: bool = False  # it had another before
    first_progress: Seconds | None = None
    progress: Seconds | None = None  # None until a first operation completes
    pauses: Annotated[tuple[Seconds, ...], Meta(max_length=8)] = ()  # the longest that ended in the last hour
    communication_seconds: Seconds = 0
    hides_communication: bool = False  # those seconds are not being counted
    feeding_seconds: Seconds = 0  # spent awaiting input that it hands on to other ranks
    activity_seconds: Annotated[dict[Text, Seconds], Meta(max_length=16)] = {}
    account: Account | None = None
    pace: Raw = Raw(b"null")  # a `pace.ProbePace`. It is large and seldom changes, so it is decoded when needed.
    groups: Annotated[tuple[Group, ...], Meta(max_length=limits.GROUPS_PER_RANK)] = ()
    groups_left_out: Count = 0  # those used longest ago
    timing_batch: Count = 0
    timings: Annotated[tuple[Timing, ...], Meta(max_length=256)] = ()
    # The rest is sent only once the rank has gone some seconds without progress.
    pending: Annotated[tuple[Pending, ...], Meta(max_length=2 * limits.GROUPS_PER_RANK)] = ()
    stack: Stack | None = None
    timeout: Seconds | None = None  # of the default group
    work: Work | None = None
    unwatched: bool = False  # an NCCL watchdog is blocked or gone, so the GPU may have completed more than is counted
