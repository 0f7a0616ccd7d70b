"""A rank that others wait for, and that waits for nobody."""

import signal
from collections.abc import Iterable

from nccl_exporter.blame.evidence import JobEvidence, RankEvidence, Sign
from nccl_exporter.blame.hearsay import behind
from nccl_exporter.blame.suspicion import Suspicion
from nccl_exporter.events.positions import Wait

# An exporter can notice an exit a second late, and two nodes' clocks differ.
_ORDER_IN_DOUBT = 2.0
# A peer's death ends a rank by an exception, an abort or its launcher's SIGTERM, and never by these.
_UNPROVOKED = (0, -signal.SIGKILL)


def first_exits(ranks: Iterable[RankEvidence]) -> list[RankEvidence]:
    """The first rank to end on each node, earliest first. Of two at the same moment, neither is the first."""
    by_node: dict[str, list[tuple[float, RankEvidence]]] = {}
    for rank in ranks:
        if rank.exit:
            by_node.setdefault(rank.node, []).append((rank.exit.at, rank))
    firsts = []
    for exits in by_node.values():
        earliest = min(at for at, _ in exits)
        tied = [rank for at, rank in exits if at == earliest]
        if len(tied) == 1:
            firsts.append((earliest, tied[0]))
    return [rank for _, rank in sorted(firsts, key=lambda first: first[0])]


def _exits_that_count(job: JobEvidence) -> set[int]:
    exits = [(rank.exit.at, rank.node) for rank in job.ranks if rank.exit]
    if not exits:
        return set()
    earliest = min(exits)[0]
    is_ordered = not job.unseen and len({node for at, node in exits if at < earliest + _ORDER_IN_DOUBT}) == 1
    return {
        rank.rank
        for rank in first_exits(job.ranks)
        if rank.exit and rank.exit.at < earliest + _ORDER_IN_DOUBT and (is_ordered or rank.exit.code in _UNPROVOKED)
    }


class Awaited:
    """All that some ranks wait for."""

    def __init__(self, waits: Iterable[Wait]) -> None:
        self.seqs: dict[str, int] = {}
        self.peers: set[int] = set()
        self.batch_peers: set[int] = set()
        for wait in waits:
            (self.peers if len(wait.peers) == 1 else self.batch_peers).update(wait.peers)
            if wait.group is not None and wait.seq is not None:
                self.seqs[wait.group] = max(wait.seq, self.seqs.get(wait.group, 0))

    def includes(self, rank: RankEvidence) -> bool:
        """Whether the rank has yet to do something that is waited for. Having the lowest number is not enough."""
        return (
            rank.positions is None
            or rank.rank in self.peers
            or any(
                position.completed is not None and position.completed < self.seqs.get(group, 0)
                for group, position in rank.positions.items()
            )
        )


def halted_ranks(job: JobEvidence) -> list[RankEvidence]:
    exits = _exits_that_count(job)
    halted = [rank for rank in job.ranks if rank.shows(Sign.HALTED) and (not rank.exit or rank.rank in exits)]
    by_themselves = [rank for rank in halted if not rank.awaits_input]
    # The input that a rank awaits may be another's work, such as a file that it has yet to write.
    is_any_at_work = any(rank.shows(Sign.COMPUTING) and not rank.awaits_input for rank in job.ranks)
    return by_themselves if by_themselves or is_any_at_work or job.unseen else halted


def halted_on_this_node(job: JobEvidence) -> set[int]:
    """The halted ranks that other nodes may be waiting for. Of those that have ended, only the first is one."""
    first = {rank.rank for rank in first_exits(job.ranks)}
    return {rank.rank for rank in job.ranks if rank.shows(Sign.HALTED) and (not rank.exit or rank.rank in first)}


def halted_or_behind(job: JobEvidence) -> Suspicion | None:
    """The halted ranks, plus those whose logs show them behind."""
    found = _awaited_and_halted(job)
    # Two ranks can halt at once, and only one of them leave a dump.
    if found and found.suspects and (more := behind(job)):
        return Suspicion(suspects=tuple({*found.suspects, *more.suspects}))
    return found


def _awaited_and_halted(job: JobEvidence) -> Suspicion | None:
    waiting = job.waiting
    if not waiting:
        return None
    awaited, halted = Awaited(wait for rank in job.ranks for wait in rank.waits), halted_ranks(job)
    if named := [rank.rank for rank in halted if awaited.includes(rank)]:
        return Suspicion(suspects=tuple(named))
    # These may be waiting unseen, or may have done their part of a batch. That is ruled out when all others wait.
    unsure = [rank.rank for rank in halted if rank.rank in awaited.batch_peers] + [
        rank.rank
        for rank in job.ranks
        if rank.shows(Sign.IDLE) and (awaited.includes(rank) or rank.rank in awaited.batch_peers)
    ]
    if unsure and waiting == job.world_size - 1:
        return Suspicion(suspects=tuple(unsure))
    return Suspicion(doubted=tuple(unsure)) if unsure else None
