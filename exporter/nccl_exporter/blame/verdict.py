"""What `judge` concludes."""

from enum import StrEnum

from msgspec import Struct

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


class Side(Struct, frozen=True):
    """Ranks that made the same call."""

    call: Wait
    ranks: tuple[int, ...]
    count: int  # with those whose numbers are not known


class Verdict(Struct, frozen=True, kw_only=True):
    reason: Reason = Reason.NONE
    suspects: tuple[int, ...] = ()
    sides: tuple[Side, ...] = ()  # of a mismatch, the largest first
    involved: tuple[int, ...] = ()  # the ranks of a mismatch or a cycle, most of them innocent
    doubted: tuple[int, ...] = ()  # behind, but not named, since they may be waiting unseen
