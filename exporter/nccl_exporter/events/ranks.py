"""What can be seen of a live rank."""

from collections.abc import Hashable, Mapping
from enum import IntEnum, StrEnum
from typing import Literal

from msgspec import Struct

from nccl_exporter.events.base import Event, Instant
from nccl_exporter.events.files import FileId
from nccl_exporter.events.probe import Frame, ProbeRecord, Stack, Work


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


class Activity(Struct, frozen=True, kw_only=True):
    """A closer look, taken only at a rank that has gone quiet."""

    work: Work
    main_switches: int  # voluntary context switches of the main thread: constant while it is in one blocking call
    main_call: Literal["running", "sleep", "futex", "socket", "other", "unknown"] = "unknown"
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


class StackTaken(Event, frozen=True, kw_only=True):
    key: str
    at: float  # monotonic
    stack: Stack
    native: tuple[Frame, ...] = ()

    def coalesce_key(self) -> Hashable:
        return ("stack", self.key)


class StackRequest(Struct, frozen=True):
    key: str
    pid: int
    stalled: bool  # native stacks pause the process, so they wait until the job stands still anyway


def process_key(pid: int, start_ticks: int, execs: int = 0) -> str:
    return f"{pid}@{start_ticks}" + (f"#{execs}" if execs else "")
