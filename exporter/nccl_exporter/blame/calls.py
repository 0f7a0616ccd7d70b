"""When every rank waits: did they make different calls, or call their groups in different orders?"""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from nccl_exporter.blame.evidence import JobEvidence
from nccl_exporter.blame.verdict import Reason, Side, Verdict
from nccl_exporter.events.positions import Wait

_Collective = tuple[str, int]
_Call = tuple[str, int | None, str | None]  # operation, elements and type


def odd_call(job: JobEvidence) -> Verdict | None:
    """Under one group and number. The odd ranks are named only against a clear majority of the whole group."""
    callers: dict[_Collective, dict[_Call, list[int | None]]] = defaultdict(lambda: defaultdict(list))
    for rank, waits in (*((rank.rank, rank.waits) for rank in job.ranks), (None, job.stray_waits)):
        for wait in waits:
            if wait.op and wait.group is not None and wait.seq is not None:
                callers[wait.group, wait.seq][wait.op, wait.elements, wait.dtype].append(rank)
    splits = [_sides(collective, calls) for collective, calls in sorted(callers.items()) if len(calls) > 1]
    splits = [sides for sides in splits if len(sides) > 1]
    if not splits:
        return None
    clear = [sides for sides in splits if _is_clear(sides, job.group_sizes.get(sides[0].call.group or ""))]
    shown = (clear or splits)[0]
    return Verdict(
        reason=Reason.MISMATCH,
        suspects=tuple({rank for sides in clear for side in sides[1:] for rank in side.ranks}),
        sides=shown,
        involved=tuple(sorted(rank for side in shown for rank in side.ranks)),
    )


def _is_clear(sides: tuple[Side, ...], group_size: int | None) -> bool:
    most, rest = sides[0].count, sum(side.count for side in sides[1:])
    return group_size is not None and 2 * most > group_size and most >= 2 * rest


def _sides(collective: _Collective, calls: dict[_Call, list[int | None]]) -> tuple[Side, ...]:
    """A call that is known only in part joins the one fuller call that it fits. If it fits several, it has no side."""
    fuller: dict[_Call, list[_Call]] = defaultdict(list)
    for op, elements, dtype in calls:
        if dtype is not None:
            fuller[op, elements, None].append((op, elements, dtype))
    for op, elements, dtype in calls:
        if elements is not None and (dtype is not None or (op, elements, None) not in fuller):
            fuller[op, None, None].append((op, elements, dtype))
    members: dict[_Call, list[int | None]] = defaultdict(list)
    for call, ranks in calls.items():
        fits = fuller.get(call, [call])
        members[fits[0]] += ranks if len(fits) == 1 else []
    group, seq = collective
    sides = [
        Side(
            call=Wait(op=op, group=group, seq=seq, elements=elements, dtype=dtype),
            ranks=tuple(sorted(rank for rank in ranks if rank is not None)),
            count=len(ranks),
        )
        for (op, elements, dtype), ranks in members.items()
    ]
    return tuple(sorted(sides, key=lambda side: (-side.count, side.call.op, side.call.shape)))


def cycle(job: JobEvidence) -> Verdict | None:
    """Ranks that each wait in a collective which the next has not joined. Which of them erred is not known."""
    # A collective is a node of its own, so a group of n ranks adds 2n edges and not n squared.
    blockers: dict[int | _Collective, list[int | _Collective]] = defaultdict(list)
    awaited: dict[str, set[int]] = defaultdict(set)
    waiters = sorted((rank for rank in job.ranks if rank.waits), key=lambda rank: rank.rank)
    for rank in waiters:
        for wait in rank.waits:
            if wait.group is not None and wait.seq is not None:
                blockers[rank.rank].append((wait.group, wait.seq))
                awaited[wait.group].add(wait.seq)
    for rank in waiters:
        for group, position in (rank.positions or {}).items():
            if position.enqueued is not None and position.enqueued + 1 in awaited.get(group, ()):
                blockers[group, position.enqueued + 1].append(rank.rank)
    try:
        TopologicalSorter(blockers).prepare()
    except CycleError as error:
        members = {node for node in error.args[1] if isinstance(node, int)}
        return Verdict(reason=Reason.CYCLE, involved=tuple(sorted(members)))
    return None
