"""Sorts out the answers that are not about the job as it runs now. `rules/attempts.py` does the same for the page."""

from collections.abc import Sequence
from typing import NamedTuple

from nccl_exporter.blame import RankEvidence
from nccl_exporter.inspection.formats import JobOnNode, NodeEvidence


class Part(NamedTuple):
    """One node's share of a job."""

    node: NodeEvidence
    job: JobOnNode

    @property
    def ranks(self) -> tuple[RankEvidence, ...]:
        return self.job.evidence.ranks

    @property
    def started(self) -> float:
        return max((rank.attempt_began for rank in self.ranks), default=0)


def without_repeats(parts: Sequence[Part]) -> list[Part]:
    """Of each node, the fullest answer. A node may be asked under two addresses, or have two daemons."""
    kept = []
    seen: set[object] = set()
    without_pids = {part.node.node for part in parts if part.node.is_limited}
    for part in sorted(parts, key=lambda part: (-len(part.ranks), part.node.is_limited)):
        node = part.node.node
        processes = ((node, rank.rank, None if node in without_pids else rank.pid) for rank in part.ranks)
        marks: set[object] = {*processes} or {node}
        if seen.isdisjoint(marks):
            kept.append(part)
            seen.update(marks)
    return kept


def by_attempt(parts: Sequence[Part]) -> tuple[list[Part], list[Part]]:
    """Those of the latest attempt, and those whose ranks last ran, or had all ended, before it started elsewhere.

    A node of spares, without which the job runs, counts among the latter.
    """
    start = max((part.started for part in parts), default=0)
    running = (part for part in parts if any((rank.last_progress or 0) > start for rank in part.ranks))
    running_size = max((part.job.evidence.world_size for part in running), default=0)
    current: list[Part] = []
    earlier: list[Part] = []
    for part in parts:
        moved = max((rank.last_progress or 0 for rank in part.ranks), default=0)
        exits = [rank.exit.at if rank.exit else start for rank in part.ranks]
        surely_moved = part.job.evidence.surely_moved_at
        is_left_out = surely_moved is not None and surely_moved < start
        is_spare = all(rank.never_joined for rank in part.ranks) and 0 < running_size < part.job.evidence.world_size
        is_earlier = bool(exits) and (part.started <= moved < start or max(exits) < start or is_left_out or is_spare)
        (earlier if is_earlier else current).append(part)
    return current, earlier
