"""The whole answer about a job. Whoever holds a Verdict only shows it."""

from enum import StrEnum

from nccl_exporter.blame.excuses import Excuse
from nccl_exporter.blame.kinds import NO_KNOWN_CAUSE, Kind
from nccl_exporter.blame.suspicion import Suspicion
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.ranks import FaultOf


class Status(StrEnum):
    """In the order in which jobs are listed."""

    STALLED = "stalled"
    FAILED = "failed"
    UNKNOWN = "unknown"  # too little is in sight to tell
    PAUSED = "paused"  # no rank makes progress, and none is known to wait, or there is an excuse
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    ENDED = "ended"


class Verdict(Suspicion, frozen=True, kw_only=True):
    """Its `cause` is in the terms of `analyze`: a stall is named for the failure that it would end in."""

    status: Status = Status.UNKNOWN
    kind: Kind = Kind.NONE
    stall_cause: str = NO_KNOWN_CAUSE  # one of STALL_CAUSES, the terms of the metrics
    fault: FaultOf = FaultOf.UNKNOWN
    nodes: tuple[str, ...] = ()  # the broken one, or those of the suspects
    may_clear: bool = False  # a rank is busy or starting, so the stall may end by itself
    certainty: int = 0  # of two verdicts on one incident, the higher is kept
    waiters: tuple[int, ...] = ()
    excuse: Excuse | None = None  # why a job that stands still is only paused
    excused: tuple[int, ...] = ()  # the ranks that have it

    @property
    def foremost(self) -> set[int]:
        """The ranks to show first, and never to cut."""
        on_cycle = (rank for side in self.sides for rank in side.ranks) if self.kind is Kind.CYCLE else ()
        return {*self.suspects, *self.excused, *on_cycle}

    @property
    def failed(self) -> bool:
        """Whether anything went wrong. A stall counts, and so does a cancellation that the logs show."""
        return self.cause is not Cause.NONE

    @property
    def may_be_the_nodes_fault(self) -> bool:
        """Whether it counts against the suspects' nodes. A hang with no known reason may be the driver's."""
        return self.fault is FaultOf.INFRASTRUCTURE or (self.fault is FaultOf.UNKNOWN and self.status is Status.STALLED)
