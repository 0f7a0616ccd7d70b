"""Who waits for whom. This only describes: a rank that is waited for may well be waiting itself."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from nccl_exporter.blame import Kind, RankEvidence
from nccl_exporter.blame.cycles import first_waits
from nccl_exporter.events.positions import WORLD, Wait
from nccl_exporter.inspection.whole_job import WholeJob

# Members of one group wait in one or two of its collectives. The cap keeps the cost linear whatever they claim.
_CALLS_PER_GROUP = 8
_UNFOLDED = 8


@dataclass(eq=False)
class Waiting:
    """Ranks in the same call. In a large job, the same call of many groups."""

    call: Wait
    ranks: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)  # in sight, and yet to get there
    awaits_unseen: bool = False
    folded: int = 1
    distance: int = 0  # 1 on a cycle, or if it waits for a rank that does not wait; 0 if no chain leads to one


def wait_graph(job: WholeJob) -> list[Waiting]:
    return folded(separate_calls(job))


def separate_calls(job: WholeJob) -> list[Waiting]:
    """The nearest to the end of the chain come first."""
    if job.evidence.mixes_worlds:
        return []
    calls: dict[tuple[object, ...], Waiting] = {}
    suspects, foremost = set(job.verdict.suspects), job.verdict.foremost
    sides = () if job.verdict.kind is Kind.CYCLE else job.verdict.sides
    disputed = {(side.call.group, side.call.seq) for side in sides if side.call.seq is not None}
    for rank in job.waiters:
        # An odd call may be queued behind others, and is shown all the same.
        odd = (wait for wait in rank.waits if rank.rank in foremost and (wait.group, wait.seq) in disputed)
        for wait in (*_first_waits(rank), *odd):
            key = wait.op, wait.group, wait.seq, wait.peers, wait.shape, wait.line, rank.rank in foremost
            if key not in calls:
                calls[key] = Waiting(wait)
            calls[key].ranks.add(rank.rank)
    rows = list(calls.values())
    _find_awaited(rows, job, suspects)
    _follow_queues([row for row in rows if (row.call.group, row.call.seq) not in disputed], rows)
    rows = [row for row in rows if row.ranks]
    _measure(rows, job)
    return sorted(rows, key=_nearest_first)


def _follow_queues(candidates: list[Waiting], rows: list[Waiting]) -> None:
    """Every member may have made a call that some only have in their queues, behind one that waits for somebody."""
    held_up = {rank for row in rows if row.awaited or row.awaits_unseen for rank in row.ranks}
    alike = defaultdict(list)
    for row in candidates:
        if not (row.awaited or row.awaits_unseen):
            alike[row.call.group, row.call.seq].append(row)
    for (_, seq), same_call in alike.items():
        queued = {rank for row in same_call for rank in row.ranks} & held_up
        for row in same_call:
            row.ranks -= queued
            row.awaited = set() if seq is None else queued


def _nearest_first(row: Waiting) -> tuple[bool, int, int, int]:
    return not row.distance, row.distance, len(row.ranks), min(row.ranks)


def _first_waits(rank: RankEvidence) -> Iterator[Wait]:
    """Where the order of a rank's calls is not known, timing may tell."""
    visible = first_waits(rank)
    yield from [wait for wait in visible if wait.started] or visible or rank.waits[:1] or [Wait()]


def _find_awaited(rows: list[Waiting], job: WholeJob, suspects: set[int]) -> None:
    """Fills in whom each row waits for. A suspect that has made the call is awaited still, as it is wrong or late."""
    by_group: dict[str, dict[int, list[Waiting]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        row.awaited = {peer for peer in row.call.peers if peer in job.ranks}
        row.awaits_unseen = len(row.awaited) < len(set(row.call.peers))
        if row.call.group is not None and row.call.seq is not None:
            by_group[row.call.group][row.call.seq].append(row)
    completed: dict[str, dict[int, int]] = defaultdict(dict)
    for rank in job.evidence.ranks:
        for group, position in (rank.positions or {}).items():
            completed[group][rank.rank] = position.completed or 0
    for group, by_seq in by_group.items():
        members = completed[group]
        for seq in sorted(by_seq)[:_CALLS_PER_GROUP]:
            there = {rank for row in by_seq[seq] for rank in row.ranks} - suspects
            late = {rank for rank, done in members.items() if done < seq and rank not in there}
            size = job.evidence.world_size if group == WORLD else job.evidence.group_sizes.get(group, 0)
            for row in by_seq[seq][:_CALLS_PER_GROUP]:
                row.awaited = late - suspects if row.ranks <= suspects else late
                row.awaits_unseen = job.evidence.unseen > 0 and len(members) < size


def _measure(rows: list[Waiting], job: WholeJob) -> None:
    held_up_by: dict[int, list[Waiting]] = defaultdict(list)
    for row in rows:
        for rank in row.awaited:
            held_up_by[rank].append(row)
    suspects = set(job.verdict.suspects)
    reached = (job.ranks.keys() - set(job.verdict.waiters)) | suspects
    level = {row for rank in reached for row in held_up_by[rank]} or {row for row in rows if row.awaits_unseen}
    if job.verdict.kind is Kind.CYCLE:
        on_cycle = job.verdict.foremost
        level = {row for row in rows if row.ranks <= on_cycle}
    # A suspect's own call is at the end of the chain.
    level |= {row for row in rows if row.ranks <= suspects}
    distance = 1
    while level:
        for row in level:
            row.distance = distance
        new = {rank for row in level for rank in row.ranks} - reached
        reached |= new
        level, distance = {row for rank in new for row in held_up_by[rank] if not row.distance}, distance + 1


def folded(rows: list[Waiting]) -> list[Waiting]:
    """Of many calls, those that differ only in their group become one row."""
    if len(rows) <= _UNFOLDED:
        return rows
    alike: dict[tuple[object, ...], Waiting] = {}
    for row in rows:
        key = row.distance, row.call.op, row.call.shape, row.call.line
        fold = alike.setdefault(key, Waiting(row.call, folded=0, distance=row.distance))
        fold.ranks |= row.ranks
        fold.awaited |= row.awaited
        fold.awaits_unseen |= row.awaits_unseen
        fold.folded += 1
    return sorted(alike.values(), key=_nearest_first)
