"""Names the suspects of a stall, as far as the ranks on this node show them."""

import math
from collections.abc import Sequence

from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.ranks import RankState
from nccl_exporter.verdict.snapshot import RankView, Stall
from nccl_exporter.verdict.waits import Finding, Position, Wait, follow_waits

# Of several suspects' states, the first here is the cause.
CAUSES = ("exited", "unresponsive", "stuck", "busy", "mismatch", "cycle", "unknown")


def judge_stall(ranks: Sequence[RankView], world_size: int) -> Stall | None:
    waiting = [rank for rank in ranks if rank.state is RankState.WAITING]
    if not waiting:
        return None
    finding = follow_waits([_position(rank) for rank in ranks if rank.basis == "probe"])
    named = {*_sure_suspects(finding, ranks), *(rank.rank for rank in ranks if rank.halted and rank.basis == "passive")}
    if len(waiting) == world_size - 1:
        batched = {peer for rank in waiting for op in rank.pending for peer in op.batch_peers}
        named |= {rank.rank for rank in ranks if rank.halted and rank.rank in batched}
    causes = {rank.state.value for rank in ranks if rank.rank in named} | {finding.kind, "unknown"}
    return Stall(
        since=min(rank.last_progress or rank.started for rank in waiting),
        cause=next(cause for cause in CAUSES if cause in causes),
        suspects=tuple(sorted(named)),
        involved=finding.involved,
        timeout=min((op.timeout for rank in waiting for op in rank.pending if op.timeout), default=None),
    )


def _sure_suspects(finding: Finding, ranks: Sequence[RankView]) -> tuple[int, ...]:
    if finding.kind != "mismatch":
        return finding.suspects
    # This node's majority may be the group's minority.
    size = max((group.size for rank in ranks for group in rank.groups if group.name == finding.group), default=math.inf)
    return finding.suspects if len(finding.involved) - len(finding.suspects) > size / 2 else ()


def _position(rank: RankView) -> Position:
    return Position(
        rank=rank.rank,
        # Only a rank that is waiting has numbers exact enough to close a cycle.
        enqueued={group.name: group.enqueued or 0 for group in rank.groups} if rank.pending else {},
        completed={group.name: group.completed or 0 for group in rank.groups},
        waits=tuple(
            Wait(
                op="" if op.op == "unknown" else op_label(op.op),
                group=op.group,
                seq=op.seq,
                peer=op.peer,
                shape=op.shape,
            )
            for op in rank.pending
        ),
        halted=rank.halted,
    )
