"""What each colour means, on every dashboard. Mostly Okabe and Ito's, with no red against green."""

from typing import NamedTuple

GOOD = "#0072B2"
STARTING = "#56B4E9"
WAITING = "#CFC9A0"  # muted, so that the one rank that is not waiting stands out
CAUTION = "#E69F00"
BAD = "#D55E00"
BROKEN = "#CC79A7"
SAVING = "#009E73"
ENDED = "#4D4D4D"
UNKNOWN = "#999999"

ACTIVITIES = {
    "other": GOOD,
    "communication": WAITING,
    "data": CAUTION,
    "gc": BAD,
    "checkpoint": STARTING,
    "compile": BROKEN,
}

# Paul Tol's light scheme, so that a GPU has the same colour in every graph.
GPU_LINES = ("#77AADD", "#EE8866", "#EEDD88", "#FFAABB", "#99DDFF", "#44BB99", "#BBCC33", "#DDDDDD")


class State(NamedTuple):
    """A query gives a state as its code, and a panel maps that back. Higher is worse."""

    code: int
    color: str


def _ranked(colors: dict[str, str]) -> dict[str, State]:
    return {name: State(code, color) for code, (name, color) in enumerate(colors.items())}


RANK_STATES = _ranked(
    {
        "terminating": ENDED,
        "running": GOOD,
        "starting": STARTING,
        "unknown": UNKNOWN,
        "waiting": WAITING,
        "busy": CAUTION,
        "exited": ENDED,
        "stuck": BAD,
        "unresponsive": BROKEN,
    }
)
PHASES = _ranked(
    {
        "training": GOOD,
        "starting": STARTING,
        "checkpointing": SAVING,
        "waiting": WAITING,
        "paused": CAUTION,
        "stalled": BAD,
        "restarting": ENDED,
        "redone": BROKEN,
        "unknown": UNKNOWN,
    }
)
JOB_STATES = _ranked(
    {
        "ended": ENDED,
        "terminating": ENDED,
        "running": GOOD,
        "starting": STARTING,
        "unknown": UNKNOWN,
        "paused": CAUTION,
        "slow": CAUTION,
        "straggling": CAUTION,
        "waiting": WAITING,
        "failed": BROKEN,
        "unreachable": BROKEN,
        "stalled": BAD,
    }
)
