"""What can be seen of a live rank."""

from collections.abc import Hashable, Mapping
from enum import IntEnum, StrEnum
from typing import Literal

from msgspec import Struct

from nccl_exporter.events.base import Event, Instant
from nccl_exporter.events.files import FileId
from nccl_exporter.events.probe import Frame, ProbeRecord, Stack, Work

# A system call. `socket` is also whatever a wait on a store can sit in, and `file` is a read, a write or a flush.
# `input` is a wait for a pipe, a connection or a child process, which is never a wait for another rank or a GPU.
Call = Literal["running", "sleep", "futex", "socket", "input", "file", "other", "unknown"]


class RankState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    WAITING = "waiting"
    BUSY = "busy"
    STUCK = "stuck"
    UNRESPONSIVE = "unresponsive"
    EXITED = "exited"
    TERMINATING = "terminating"
    UNKNOWN = "unknown"


GONE_STATES = (RankState.EXITED, RankState.TERMINATING)


class Basis(StrEnum):
    PROBE = "probe"  # it has sequence numbers
    PASSIVE = "passive"


class FaultOf(StrEnum):
    JOB = "job"
    INFRASTRUCTURE = "infrastructure"
    UNKNOWN = "unknown"


class Proof(IntEnum):
    """How it is known that a process is a rank. Of two that claim one rank, the higher wins."""

    LAUNCHED = 1  # a launcher's child or a GPU's user; it may be a wrapper script
    BACKEND_THREADS = 2
    PROBE_FILE = 3
    PROBE = 4


class Process(Struct, frozen=True, kw_only=True):
    """The facts about a rank's process that hold for its whole life."""

    key: str  # names this process and no other, even after its pid is reused
    started: float  # Unix time
    proof: Proof
    pid: int | None = None  # None when only its probe's file is visible
    env: Mapping[str, str] = {}
    pod_uid: str | None = None
    slurm_id: str | None = None
    ray: bool = False
    backend: str = ""
    logs: tuple[FileId, ...] = ()
    has_probe: bool = False  # even if it has yet to report
    parent: int | None = None  # its pid
    launcher: int | None = None  # its pid, where nothing else tells one launch from another


class Activity(Struct, frozen=True, kw_only=True):
    """A closer look, taken only at a rank that has gone quiet."""

    work: Work
    thread: int | None = None  # as in Stack: the one taken to train, which the next three are of
    main_switches: int  # voluntary context switches: constant while it is in one blocking call
    main_call: Call = "unknown"
    main_io_calls: int = 0  # reads and writes that have returned
    log_bytes: int = 0  # written to a log that no other rank shares
    launcher_stopped: bool = False


class RankSeen(Event, frozen=True, kw_only=True):
    """Sent about once a second for each live rank. When these stop, the daemon is blind to it."""

    process: Process
    at: float  # monotonic
    run_state: str = ""  # as in /proc/PID/stat: R, S, D, T ...
    record: ProbeRecord | None = None
    activity: Activity | None = None

    def coalesce_key(self) -> Hashable:
        return ("rank", self.process.key)


class RankGone(Event, frozen=True, kw_only=True):
    key: str
    at: Instant
    record: ProbeRecord | None = None  # its last words
    exit_code: int | None = None  # negative for a signal


class UnnumberedSeen(Event, frozen=True):
    """All the processes that have a process group, and of which nothing tells the rank."""

    processes: tuple[Process, ...]

    def coalesce_key(self) -> Hashable:
        return "unnumbered"


class StackTaken(Event, frozen=True, kw_only=True):
    key: str
    at: float  # monotonic
    stack: Stack
    native: tuple[Frame, ...] = ()

    def coalesce_key(self) -> Hashable:
        return ("stack", self.key)


class LoaderSeen(Event, frozen=True, kw_only=True):
    """What the workers do, of a rank that waits for its DataLoader."""

    key: str
    frames: tuple[Frame, ...] = ()  # of a worker that is still at a batch
    has_died: bool = False

    def coalesce_key(self) -> Hashable:
        return ("loader", self.key)


class StackRequest(Struct, frozen=True):
    key: str
    pid: int
    stalled: bool  # native stacks pause the process, so they wait until the job stands still anyway
    of_workers: bool = False

    @property
    def name(self) -> str:
        return f"{self.key}/workers" if self.of_workers else self.key


def process_key(pid: int, start_ticks: int, execs: int = 0) -> str:
    return f"{pid}@{start_ticks}" + (f"#{execs}" if execs else "")
