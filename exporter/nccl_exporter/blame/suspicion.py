"""What one rule of blame finds. `judge` makes a whole verdict of it."""

from msgspec import Struct

from nccl_exporter.blame.evidence import Assumption
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.positions import Wait


class Side(Struct, frozen=True):
    """Ranks that made the same call."""

    call: Wait
    ranks: tuple[int, ...]
    count: int  # with those whose numbers are not known


class Suspicion(Struct, frozen=True, kw_only=True):
    suspects: tuple[int, ...] = ()
    assumption: Assumption | None = None  # what the suspects rest on
    cause: Cause = Cause.NONE  # a rule gives one only if it knows more than that ranks wait
    sides: tuple[Side, ...] = ()  # the largest first; on a cycle, each then waits for the next
    doubted: tuple[int, ...] = ()  # behind, but not named, since they may be waiting unseen
    broken_node: str = ""  # whose hardware broke down
    breakdowns: tuple[Breakdown, ...] = ()

    @property
    def names_something(self) -> bool:
        return bool(self.suspects or self.broken_node)
