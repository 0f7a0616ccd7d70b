"""The table of kinds: each way in which a rank or a node comes to be named. rules/ and grafana/ import it."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from nccl_exporter.blame import alone, calls, cycles, failures, halted, hardware, hearsay, left_behind
from nccl_exporter.blame.causes import OF_WAITING
from nccl_exporter.blame.evidence import JobEvidence
from nccl_exporter.blame.suspicion import Suspicion
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.ranks import FaultOf, RankState

NO_KNOWN_CAUSE = "unknown"
# Of several suspects' states, the first here is the cause of the stall.
HALTED_STATES = (RankState.EXITED, RankState.UNRESPONSIVE, RankState.STUCK, RankState.BUSY)
# A rank in one of these may only be slow, so its page waits for a share of the timeout.
SLOW_STATES = (RankState.BUSY, RankState.STARTING)

# These failures are the waiting itself, and say nothing of its reason.
_WHILE_WAITING = frozenset({Cause.NONE, Cause.UNKNOWN, *OF_WAITING})
_AT_START_UP = frozenset({Cause.RENDEZVOUS_FAILURE})
_WITH_A_REASON = frozenset(Cause) - _WHILE_WAITING - _AT_START_UP | {Cause.UNKNOWN}

_SEE_ITS_GPU = (
    "Run `nvidia-smi` and `dmesg | grep Xid` on the suspect's node. If they show no fault, suspect an earlier kernel."
)
_NEVER_STARTED = "is in no collective, and never started the awaited one"


class KindRow(NamedTuple):
    rule: Callable[[JobEvidence], Suspicion | None] | None
    deed: str = ""  # follows "rank 5"
    deed_is_state: bool = False  # where the rank is seen live, its state says more
    unnamed: str = "ranks wait"  # what is said of the job when no rank can be named
    label: str = ""  # the cause of the stall in metrics; empty where that is the suspect's state
    page_state: str = ""  # the suspect's `state` in the Prometheus rules, where that is not `label`
    fault: FaultOf | None = None  # None where it depends on the suspect
    advice: str = ""  # where the suspect's line of code is not the place to start
    tried_after: frozenset[Cause] = _WHILE_WAITING  # the first failures in a log that leave the rule open


class Kind(Enum):
    """From the surest to the weakest. The first whose rule finds something decides."""

    HALTED = KindRow(halted.halted_or_behind, _NEVER_STARTED, deed_is_state=True)
    OUTVOTED = KindRow(hearsay.outvoted, "is said by several ranks to differ from them")
    MISMATCH = KindRow(
        calls.odd_call,
        "made a different call",
        unnamed="ranks made different calls",
        label="mismatch",
        fault=FaultOf.JOB,
    )
    ACCUSED = KindRow(hearsay.accused_of_lateness, "is reported not to have joined the collective")
    LEFT_BEHIND = KindRow(
        left_behind.left_behind,
        "is left behind in collectives that its peers have completed",
        label="left_behind",
        advice=_SEE_ITS_GPU,
    )
    GPU_NOT_STARTED = KindRow(
        alone.gpu_not_started,
        "has a GPU that never reached the collective",
        label="gpu_not_started",
        advice=_SEE_ITS_GPU,
    )
    HARDWARE = KindRow(hardware.broken_node, "has a GPU that broke down", label="hardware", page_state="gpu_fault")
    COMPUTING = KindRow(alone.computing, "is busy, with its GPU at work", page_state=RankState.BUSY)
    ALONE_HALTED = KindRow(alone.alone_halted, _NEVER_STARTED, deed_is_state=True)
    LATE_START = KindRow(alone.late_start, "has not joined the others", label="starting")
    BEHIND = KindRow(hearsay.behind, _NEVER_STARTED)
    FINISHED = KindRow(hearsay.finished, "reached the end of the program while others still had a collective to run")
    SILENT = KindRow(hearsay.silent, "logged no timeout")
    CYCLE = KindRow(cycles.cycle, unnamed="ranks wait for each other in a cycle", label="cycle", fault=FaultOf.JOB)
    NO_START = KindRow(hearsay.accused_of_not_starting, "is reported not to have connected", tried_after=_AT_START_UP)
    OWN_FAULT = KindRow(failures.failed_first, tried_after=_WITH_A_REASON)
    # No rule leads to these two.
    NAMED_IN_LOGS = KindRow(None, "is blamed by its node's logs")
    NONE = KindRow(None)

    @property
    def row(self) -> KindRow:
        return self.value

    @property
    def page_state(self) -> str:
        return self.row.page_state or self.row.label


STALL_CAUSES = (*HALTED_STATES, *(kind.row.label for kind in Kind if kind.row.label), NO_KNOWN_CAUSE)
