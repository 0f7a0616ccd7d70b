"""Which ranks do the same work: those of one pipeline stage, or else all."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from nccl_exporter.events.pace import RankPace


class Peers(NamedTuple):
    ranks: list[int]
    stage: int | None = None


def peer_groups(paces: Mapping[int, RankPace], *, sees_all: bool) -> list[Peers]:
    """A rank in a pipeline whose stage cannot be told has no peers."""
    stages = _stages_by_partners(paces) if sees_all else {}
    stages |= {rank: pace.stage for rank, pace in paces.items() if pace.stage is not None}
    if not stages and not any(pace.sends for pace in paces.values()):
        return [Peers(list(paces))]
    by_stage = defaultdict(list)
    for rank, stage in sorted(stages.items()):
        by_stage[stage].append(rank)
    alone = [Peers([rank]) for rank in paces if rank not in stages]
    return [*(Peers(ranks, stage) for stage, ranks in sorted(by_stage.items())), *alone]


def _stages_by_partners(paces: Mapping[int, RankPace]) -> dict[int, int]:
    """Ranks that are linked by transfers form one pipeline, and their order is that of its stages."""
    links = defaultdict(set)
    for rank, pace in paces.items():
        for partner in pace.partners:
            if partner in paces:
                links[rank].add(partner)
                links[partner].add(rank)
    pipelines, seen = [], set()
    for first in links:
        members = [] if first in seen else [first]
        seen.add(first)
        for member in members:
            members += links[member] - seen
            seen |= links[member]
        pipelines.append(sorted(members))
    # A shorter one has a link that was not seen.
    length = max(map(len, pipelines), default=0)
    return {rank: stage for members in pipelines if len(members) == length for stage, rank in enumerate(members)}
