"""Where many ranks' DataLoaders are slow, only the rank with the very slowest is seen to wait for its data."""

from statistics import median

from nccl_exporter.pace.late import Late
from nccl_exporter.pace.trend import Ranks

# Some of a rank's workers may be those of an evaluation, and idle. Below this, the figure tells nothing.
_LEAST_BUSY = 0.3
_HAD_TIME_TO_SPARE = 0.8


def as_short_of_data(ranks: Ranks, late: Late) -> list[int]:
    """The peers whose workers have so little time to spare that curing the late ranks would gain little."""
    own = [busy for rank in late.ranks if (busy := ranks[rank].recent.workers_busy) is not None]
    if not own or median(own) < _LEAST_BUSY:
        return []
    least = median(own) * (1 - late.gap / 4)
    return [rank for rank in late.peers if (ranks[rank].recent.workers_busy or 0) >= least]


def has_run_short(ranks: Ranks, rank: int) -> bool:
    """Sure enough to name it: its workers had time to spare, and have none now."""
    _, recent, best = ranks[rank]
    before = best.workers_busy if best else None
    return recent.workers_busy == 1 and before is not None and before < _HAD_TIME_TO_SPARE
