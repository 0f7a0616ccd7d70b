"""What `judge` concludes."""

from enum import StrEnum

from msgspec import Struct

from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.positions import Wait


class Reason(StrEnum):
    """The rule that decided."""

    NONE = "none"  # no rule applies; ranks may be waiting all the same
    OWN_FAULT = "own_fault"
    HALTED = "halted"
    MISMATCH = "mismatch"
    OUTVOTED = "outvoted"
    ACCUSED = "accused"
    BEHIND = "behind"
    FINISHED = "finished"
    SILENT = "silent"
    CYCLE = "cycle"
    LEFT_BEHIND = "left_behind"
    GPU_NOT_STARTED = "gpu_not_started"
    HARDWARE = "hardware"
    COMPUTING = "computing"
    ALONE_HALTED = "alone_halted"
    LATE_START = "late_start"


class Side(Struct, frozen=True):
    """Ranks that made the same call."""

    call: Wait
    ranks: tuple[int, ...]
    count: int  # with those whose numbers are not known


class Verdict(Struct, frozen=True, kw_only=True):
    reason: Reason = Reason.NONE
    suspects: tuple[int, ...] = ()
    sides: tuple[Side, ...] = ()  # of a mismatch or a cycle, the largest first
    involved: tuple[int, ...] = ()  # the ranks of a mismatch or a cycle, most of them innocent
    doubted: tuple[int, ...] = ()  # behind, but not named, since they may be waiting unseen
    node: str = ""  # whose hardware broke down
    breakdowns: tuple[Breakdown, ...] = ()

    @property
    def names_something(self) -> bool:
        return bool(self.suspects or self.node)
