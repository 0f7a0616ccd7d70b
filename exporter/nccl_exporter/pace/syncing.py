"""Ranks that only look late. Without timing, a rank counts as communicating while it has a collective queued.

A host that runs ahead of its GPU always has one. A host that waits for its GPU, as rank 0 does to log the loss, has
none for much of each step, and holds nobody up.
"""

from statistics import median

from nccl_exporter.pace.gauges import NOT_OWN
from nccl_exporter.pace.trend import Ranks, share_of

_SAME_SHARE = 0.05
# The straggler alert needs half as much again, which leaves room for the error of sampling.
_LEAST_WORK = 0.1


def awaiting_their_gpus(ranks: Ranks) -> tuple[int, ...]:
    """Those that at times have nothing queued, and no work on the host to show for it."""
    periods = {rank: each.recent for rank, each in ranks.items()}
    queued = {rank: each.recorded_share for rank, each in periods.items() if each.recorded_share is not None}
    work = {rank: 1 - share_of(periods[rank], NOT_OWN) for rank in queued}
    most = max(queued.values(), default=0)
    waiting = {rank for rank, share in queued.items() if share >= most - _SAME_SHARE}
    usual_work = median([work[rank] for rank in waiting] or [0])
    # All the ranks in sight may be late together, so those that wait most are compared with no work at all.
    extra_work = {rank: work[rank] - (0 if rank in waiting else usual_work) for rank in queued}
    return tuple(rank for rank, share in queued.items() if share < 1 - _SAME_SHARE and extra_work[rank] < _LEAST_WORK)
