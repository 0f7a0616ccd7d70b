"""When every rank waits: did they make different calls?"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from nccl_exporter.blame.evidence import JobEvidence, RankEvidence
from nccl_exporter.blame.suspicion import Side, Suspicion
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.positions import Collective, Wait

_Call = tuple[str, int | None, str | None]  # operation, elements and type
# A rank with more unfinished calls in no known order tells little, and would add a pair for every two.
MOST_UNORDERED = 4


def odd_call(job: JobEvidence) -> Suspicion | None:
    """Different calls under one group and number. The odd ranks are named only against a clear majority."""
    callers: dict[Collective, dict[_Call, list[int | None]]] = defaultdict(lambda: defaultdict(list))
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
    return Suspicion(
        cause=Cause.COLLECTIVE_MISMATCH,
        suspects=tuple({rank for sides in clear for side in sides[1:] for rank in side.ranks}),
        sides=with_lines(job, _with_title(job, shown)),
    )


def _is_clear(sides: tuple[Side, ...], group_size: int | None) -> bool:
    most, rest = sides[0].count, sum(side.count for side in sides[1:])
    return group_size is not None and 2 * most > group_size and most >= 2 * rest


def _sides(collective: Collective, calls: dict[_Call, list[int | None]]) -> tuple[Side, ...]:
    """The ranks of each different call, the most first."""
    # A call that is known only in part joins the one fuller call that it fits. If it fits several, it has no side.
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
        members[fits[0]].extend(ranks if len(fits) == 1 else ())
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


def _with_title(job: JobEvidence, sides: tuple[Side, ...]) -> tuple[Side, ...]:
    waits = (wait for rank in job.ranks for wait in rank.waits if wait.group == sides[0].call.group)
    title = next((wait.group_title for wait in waits if wait.group_title), "")
    return tuple(replace(side, call=replace(side.call, group_title=title)) for side in sides)


def with_lines(job: JobEvidence, sides: tuple[Side, ...]) -> tuple[Side, ...]:
    """Each side with the line from which most of its ranks made the call."""
    waits_of = {rank.rank: rank.waits for rank in job.ranks}

    def commonest(side: Side) -> str:
        if side.call.seq is None:  # A transfer is one rank's.
            return side.call.line
        place = side.call.group, side.call.seq
        lines = Counter(each.line for rank in side.ranks for each in waits_of[rank] if (each.group, each.seq) == place)
        return min(filter(None, lines), key=lambda line: (-lines[line], line), default="")

    return tuple(replace(side, call=replace(side.call, line=commonest(side))) for side in sides)


def earliest_calls(rank: RankEvidence) -> dict[Collective, Wait]:
    """The unfinished collective that the rank called first, or all of them where their order is not known."""
    calls = {(each.group, each.seq): each for each in rank.waits if each.group is not None and each.seq is not None}
    if len(calls) > 1 and all(wait.order is not None for wait in calls.values()):
        return dict([min(calls.items(), key=lambda call: call[1].order or 0)])
    return calls


def coming_collectives(rank: RankEvidence) -> Iterable[Collective]:
    """In each group, the collective that the rank waits in or will call next."""
    coming = {group: at.enqueued + 1 for group, at in (rank.positions or {}).items() if at.enqueued is not None}
    coming |= {wait.group: wait.seq for wait in rank.waits if wait.group is not None and wait.seq is not None}
    return coming.items()


def call_orders(rank: RankEvidence) -> Iterator[tuple[Collective, Collective]]:
    """Pairs of collectives: the rank waits in the first, and comes to the second only after it."""
    firsts = earliest_calls(rank)
    later = coming_collectives(rank)
    if len(firsts) > MOST_UNORDERED:
        return
    for first in firsts:
        yield from ((first, then) for then in later if then not in firsts)
