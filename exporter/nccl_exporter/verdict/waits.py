"""Follows who waits for whom, across process groups. Serves live ranks and recorder dumps alike."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Literal

from msgspec import Struct


class Wait(Struct, frozen=True, kw_only=True):
    """An unfinished operation: a collective (`group` and `seq`), or a send or receive (`peer`)."""

    op: str  # empty where it is not known
    group: str | None = None
    seq: int | None = None
    peer: int | None = None
    shape: str | None = None  # only where every member must pass the same sizes and types


class Position(Struct, frozen=True, kw_only=True):
    """Where one rank stands. The mappings hold every group that it belongs to."""

    rank: int
    enqueued: Mapping[str, int]
    completed: Mapping[str, int]
    waits: tuple[Wait, ...] = ()  # the oldest of each group
    halted: bool = False  # positively known not to be waiting


class Finding(Struct, frozen=True, kw_only=True):
    kind: Literal["root", "mismatch", "cycle", "none"]
    suspects: tuple[int, ...] = ()
    involved: tuple[int, ...] = ()  # the ranks of a mismatch or a cycle, most of them innocent
    group: str | None = None
    seq: int | None = None


def follow_waits(positions: Sequence[Position]) -> Finding:
    """Ranks with no position are never named. The cost is linear in ranks and groups."""
    if roots := _roots(positions):
        return Finding(kind="root", suspects=roots)
    return _mismatch(positions) or _cycle(positions) or Finding(kind="none")


def _roots(positions: Sequence[Position]) -> tuple[int, ...]:
    awaited: dict[str, int] = {}
    peers = set()
    for position in positions:
        for wait in position.waits:
            peers.add(wait.peer)
            if wait.group is not None and wait.seq is not None:
                awaited[wait.group] = max(wait.seq, awaited.get(wait.group, 0))
    return tuple(
        sorted(
            position.rank
            for position in positions
            if position.halted
            and (position.rank in peers or any(done < awaited.get(g, 0) for g, done in position.completed.items()))
        )
    )


def _mismatch(positions: Sequence[Position]) -> Finding | None:
    calls: dict[tuple[str, int], dict[tuple[str, str | None], list[int]]] = defaultdict(lambda: defaultdict(list))
    for position in positions:
        for wait in position.waits:
            if wait.op and wait.group is not None and wait.seq is not None:
                calls[wait.group, wait.seq][wait.op, wait.shape].append(position.rank)
    for (group, seq), variants in sorted(calls.items()):
        if len(variants) > 1:
            most, *others = sorted(variants.values(), key=len, reverse=True)
            odd = sorted(rank for ranks in others for rank in ranks)
            # With no clear majority there is no telling which side is wrong.
            suspects = tuple(odd) if len(most) >= 2 * len(odd) else ()
            return Finding(kind="mismatch", suspects=suspects, involved=tuple(sorted(most + odd)), group=group, seq=seq)
    return None


def _cycle(positions: Sequence[Position]) -> Finding | None:
    """Ranks that each wait in a collective which the next has not joined. Which of them erred is not known."""
    # A collective is a node of its own, so a group of n ranks adds 2n edges and not n squared.
    blockers: dict[int | tuple[str, int], list[int | tuple[str, int]]] = defaultdict(list)
    awaited: dict[str, set[int]] = defaultdict(set)
    for position in positions:
        for wait in position.waits:
            if wait.group is not None and wait.seq is not None:
                blockers[position.rank].append((wait.group, wait.seq))
                awaited[wait.group].add(wait.seq)
    for position in positions:
        for group, enqueued in position.enqueued.items():
            if enqueued + 1 in awaited.get(group, ()):
                blockers[group, enqueued + 1].append(position.rank)
    try:
        TopologicalSorter(blockers).prepare()
    except CycleError as error:
        return Finding(kind="cycle", involved=tuple(sorted({node for node in error.args[1] if isinstance(node, int)})))
    return None
