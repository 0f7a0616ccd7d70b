"""When every rank waits alike: did one node's hardware break down as the stall began?"""

from collections import defaultdict

from msgspec.structs import replace

from nccl_exporter.blame.evidence import JobEvidence, Sign
from nccl_exporter.blame.suspicion import Suspicion
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.logs import Cause

# A job outlives a breakdown by up to a step, and a poll notices one up to 10 s late.
_BEFORE, _AFTER = 30.0, 20.0
_TWO_READINGS = 10.0  # which it takes to know that a port is in use


def timely_breakdowns(job: JobEvidence) -> dict[str, list[tuple[Breakdown, int | None]]]:
    """By node, those near the time at which its own ranks stopped, each with the rank whose GPU it is."""
    if not job.breakdowns:
        return {}
    ranks_of = defaultdict(list)
    for rank in job.ranks:
        ranks_of[rank.node].append(rank)
    timely = defaultdict(list)
    for node, breakdowns in job.breakdowns.items():
        stops = [rank.quiet_since for rank in ranks_of[node] if rank.quiet_since is not None]
        for breakdown in breakdowns:
            if stops and min(stops) - _BEFORE <= breakdown.at <= max(stops) + _AFTER:
                users = [rank.rank for rank in ranks_of[node] if rank.gpu_uuid == breakdown.gpu_uuid != ""]
                timely[node].append((breakdown, users[0] if len(users) == 1 else None))
    return timely


def unwatched_nodes(job: JobEvidence) -> set[str]:
    """Those that began to watch their hardware too late to know of a breakdown."""
    return {
        rank.node
        for rank in job.ranks
        if rank.quiet_since is not None and job.watched_since.get(rank.node, 0) > rank.quiet_since - _TWO_READINGS
    }


def _only_breakdowns(job: JobEvidence) -> tuple[str, list[tuple[Breakdown, int | None]]]:
    """The one node that has timely ones. Those on several nodes are a switch's or the fabric's, and name none."""
    timely = timely_breakdowns(job)
    return next(iter(timely.items())) if len(timely) == 1 and not job.unseen else ("", [])


def broken_node(job: JobEvidence) -> Suspicion | None:
    node, found = _only_breakdowns(job)
    if not found or unwatched_nodes(job) - {node}:
        return None
    users = {rank for _, rank in found if rank is not None}
    # A failed GPU can hold its host up before the collective is enqueued.
    odd = job.all_but_one(Sign.WAITING)
    if job.waiting < len(job.ranks) and not (odd and odd.rank in users and odd.shows(Sign.COMPUTING)):
        return None
    breakdowns = tuple(each for each, _ in found)
    cause = Cause.GPU_FAULT if any(each.gpu_uuid for each in breakdowns) else Cause.NETWORK_ERROR
    return Suspicion(suspects=tuple(users), cause=cause, broken_node=node, breakdowns=breakdowns)


def with_broken_gpus(job: JobEvidence, suspicion: Suspicion) -> Suspicion:
    """Adds the breakdowns of the suspects' own GPUs. A failed GPU may halt its rank, which is then named for that."""
    node, found = _only_breakdowns(job)
    own = tuple(each for each, rank in found if rank in suspicion.suspects)
    return replace(suspicion, broken_node=node, breakdowns=own) if own and not suspicion.broken_node else suspicion
