"""When every rank waits: do some wait for each other in a cycle?

The graph's nodes are calls. An edge leads from a call to the one that a rank waits in, if the first cannot end until
that rank has moved on. Most calls only wait behind the cycle, and are left out.
"""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from nccl_exporter.blame.calls import MOST_UNORDERED, call_orders, coming_collectives, earliest_calls, with_lines
from nccl_exporter.blame.evidence import JobEvidence, RankEvidence
from nccl_exporter.blame.suspicion import Side, Suspicion
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.positions import Wait

# A collective's group and number. For a send or a receive: no group, its rank, and its peer.
_Call = tuple[str, int, int]
_Graph = dict[_Call, dict[_Call, list[RankEvidence]]]  # on each edge, the ranks that hold the first call up
_SEARCHES = 8  # Each costs one pass over the graph.


def first_waits(rank: RankEvidence) -> list[Wait]:
    """What the rank waits in now, or all its unfinished calls where their order is not known."""
    waits = [*earliest_calls(rank).values(), *(wait for wait in rank.waits if wait.peers and wait.seq is None)]
    if len(waits) > 1 and all(wait.order is not None for wait in waits):
        waits = [min(waits, key=lambda wait: wait.order or 0)]
    return waits


def cycle(job: JobEvidence) -> Suspicion | None:
    """Which of the ranks on it erred is not known. Each side waits for the next, and the last for the first."""
    firsts = {rank.rank: _blocking_calls(rank) for rank in job.ranks if rank.waits}
    if len({call for calls in firsts.values() for call in calls}) < 2:
        return None
    graph = _graph(job, firsts)
    path = _short_cycle(graph)
    if not path:
        return None
    sides = []
    for index, call in enumerate(path):
        ranks = tuple(sorted({rank.rank for rank in graph[path[index - 1]][call]}))
        sides.append(Side(firsts[ranks[0]][call], ranks, len(ranks)))
    start = min(range(len(sides)), key=lambda index: (-sides[index].count, sides[index].ranks))
    return Suspicion(cause=Cause.COLLECTIVE_MISMATCH, sides=with_lines(job, (*sides[start:], *sides[:start])))


def _blocking_calls(rank: RankEvidence) -> dict[_Call, Wait]:
    waits = first_waits(rank)
    # Beside a collective, a transfer with no known place may have been posted ahead, and hold nothing up.
    waits = [wait for wait in waits if wait.seq is not None] or waits
    calls = {}
    for wait in waits if len(waits) <= MOST_UNORDERED else ():
        if wait.group is not None and wait.seq is not None:
            calls[wait.group, wait.seq, 0] = wait
        elif len(wait.peers) == 1:  # Of several peers, it is not known which is late.
            calls["", rank.rank, wait.peers[0]] = wait
    return calls


def _graph(job: JobEvidence, firsts: dict[int, dict[_Call, Wait]]) -> _Graph:
    awaited = {call for calls in firsts.values() for call in calls}
    transfers_with: dict[int, list[_Call]] = defaultdict(list)
    for call in awaited:
        if not call[0]:
            transfers_with[call[2]].append(call)
    graph: _Graph = defaultdict(lambda: defaultdict(list))
    for rank in job.ranks:
        own = firsts.get(rank.rank, {})
        held_up = [*_later_collectives(rank, own), *_later_transfers(rank, transfers_with[rank.rank], firsts)]
        for call in awaited.intersection(held_up):
            for first in own:
                graph[call][first].append(rank)
    return graph


def _later_collectives(rank: RankEvidence, own: dict[_Call, Wait]) -> Iterator[_Call]:
    yield from ((*then, 0) for _, then in call_orders(rank))
    if own and not any(group for group, _, _ in own):  # It waits in transfers.
        yield from ((group, seq, 0) for group, seq in coming_collectives(rank))


def _later_transfers(rank: RankEvidence, calls: list[_Call], firsts: dict[int, dict[_Call, Wait]]) -> Iterator[_Call]:
    """Those of the other ranks' transfers with this rank to which it has yet to come."""
    now_in = first_waits(rank) if calls else []
    is_held_up = any(wait.order is not None for wait in now_in) or any(
        at.enqueued is not None for at in (rank.positions or {}).values()
    )
    for call in calls if is_held_up else ():
        peer, theirs = call[1], firsts[call[1]][call]
        # Two receives, or two sends, never meet.
        is_same_way = all(each.one_way and each.op == theirs.op for each in rank.waits if peer in each.peers)
        if (theirs.one_way and is_same_way) or not any(peer in wait.peers for wait in now_in):
            yield call


def _short_cycle(graph: _Graph) -> list[_Call]:
    """A longer cycle beside the shortest only adds victims."""
    try:
        TopologicalSorter({call: sorted(graph[call]) for call in sorted(graph)}).prepare()
    except CycleError as error:
        found: list[_Call] = error.args[1][1:]
        # Every cycle passes the rank that erred, and so the calls that are most waited behind.
        starts = sorted(found, key=lambda call: -len(graph[call]))[:_SEARCHES]
        return min((_shortest_through(start, graph) for start in starts), key=lambda path: (len(path), sorted(path)))
    return []


def _shortest_through(start: _Call, graph: _Graph) -> list[_Call]:
    came_from: dict[_Call, _Call] = {}
    queue = [start]
    for call in queue:
        for following in sorted(graph.get(call, {}).keys() - came_from.keys()):
            came_from[following] = call
            queue.append(following)
        if start in came_from:
            break
    path = [came_from[start]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    return path[::-1]
