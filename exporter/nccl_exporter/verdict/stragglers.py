"""Works out from timeouts and counters which rank the others were waiting for, or where they disagreed."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from operator import itemgetter

from msgspec import Struct

from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.logs import Cause, Fault
from nccl_exporter.limits import RANKS_PER_JOB
from nccl_exporter.state.timeouts import KnownTimeout
from nccl_exporter.text import rank_ranges
from nccl_exporter.verdict.findings import Evidence, Failure, awaited_by

WHOLE_JOB = "these files hold the output of every rank on the nodes that they cover"
_SMALL_NODE, _USUAL_NODE = 4, 8
# Members of these may pass different sizes, or call different operations.
_UNEVEN = ("all_to_all", "gather", "scatter", "send", "recv", "other")


class Lead(Struct, frozen=True):
    suspects: tuple[int, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    assumption: str | None = None


def name_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {rank_ranges(ranks)}"


def find_mismatch(failure: Failure) -> Lead | None:
    """Members of one group that timed out on the same sequence number in different calls."""
    for (_, seq), members in _by_collective(failure.timeouts).items():
        labels = {op_label(known.event.op or "") for known in members}
        if seq is None or labels & {"send", "recv", "other"} or not _is_one_group(members):
            continue
        if "coalesced" in labels and len(labels) > 1:
            continue
        sized = labels.isdisjoint(_UNEVEN) and all(known.event.numel is not None for known in members)
        calls = defaultdict(list)
        for known in members:
            calls[known.event.op, known.event.numel if sized else None].append(known)
        if len(calls) < 2:
            continue
        most, *others = sorted(calls.values(), key=len, reverse=True)
        odd = [known.rank for group in others for known in group if known.rank is not None]
        evidence = tuple(
            Evidence.at(group[0].sighting, f"{_who(group)} called {_call(group[0], sized)} as collective {seq}")
            for group in [most, *others][:6]
        )
        return Lead(tuple(sorted(odd)) if len(most) >= 3 * len(odd) else (), evidence)
    return None


def find_straggler(failure: Failure) -> Lead | None:
    return _accused(failure) or _behind(failure) or _left_early(failure) or _absent(failure)


def describe_waits(failure: Failure) -> Iterator[Evidence]:
    waits = defaultdict(list)
    for known in _first_of_each_rank(failure.timeouts):
        waits[known.event.op, known.event.seq].append(known)
    for members in sorted(waits.values(), key=len, reverse=True)[:6]:
        limit = members[0].event.timeout_ms
        after = f" after {limit / 1000:g} s" if limit else ""
        yield Evidence.at(members[0].sighting, f"{_who(members)} timed out{after} in {describe_work(members[0])}")


def describe_work(known: KnownTimeout) -> str:
    event = known.event
    name = event.op or ("a gloo operation" if event.group_rank is None else "a collective")
    return name if event.seq is None else f"{name} {event.seq}"


def _accused(failure: Failure) -> Lead | None:
    """Desync reports and monitored barriers name ranks, by their number within the group."""
    if failure.log.has_subgroups:
        return None
    for finding in reversed(failure.findings):
        event = finding.sighting.event
        if not isinstance(event, Fault) or event.cause is not Cause.COLLECTIVE_TIMEOUT:
            continue
        if accused := set(event.blames) - failure.victims:
            text = f"{finding.summary}: {rank_ranges(accused)}"
            return Lead(tuple(sorted(accused)), (Evidence.at(finding.sighting, text),))
    return None


def _behind(failure: Failure) -> Lead | None:
    """An idle rank whose own counters stop short of the collective that others wait in."""
    awaited: dict[str | None, int] = {}
    for known in failure.counters:
        counters = known.event
        if (seq := awaited_by(counters)) is not None:
            awaited[counters.group] = min(seq, awaited.get(counters.group, seq))
    behind = {
        known.event.rank: known
        for known in failure.counters
        if known.event.rank is not None
        and known.event.rank not in failure.victims
        and (known.event.last_enqueued or 0) < awaited.get(known.event.group, 0)
    }
    if not _are_few(behind, failure.victims):
        return None
    first = behind[min(behind)]
    text = (
        f"{name_ranks(behind)} had finished collective {first.event.last_enqueued} of group {first.event.group} "
        f"and never started {awaited[first.event.group]}"
    )
    return Lead(tuple(sorted(behind)), (Evidence.at(first.sighting, text),))


def _left_early(failure: Failure) -> Lead | None:
    """A rank that reached the end of its program about one timeout before the others gave up."""
    if not failure.timeouts:
        return None
    first = min(failure.timeouts, key=lambda known: known.sighting.order)
    waited = (first.event.timeout_ms or 0) / 1000
    left = {}
    for rank, sighting in failure.log.done_ranks.items():
        gap = first.sighting.seconds_after(sighting)
        if rank not in failure.victims and first.sighting.follows(sighting) and (gap or 0) < 2 * waited + 60:
            left[rank] = sighting
    if not _are_few(left, failure.victims):
        return None
    text = f"{name_ranks(left)} reached the end of the program while others still had a collective to run"
    return Lead(tuple(sorted(left)), (Evidence.at(left[min(left)], text),))


def _absent(failure: Failure) -> Lead | None:
    """Ranks missing from those that timed out together."""
    if not failure.whole_job or failure.log.is_abridged:
        return None
    firsts = _first_of_each_rank(failure.timeouts)
    nccl = [known for known in firsts if known.event.group_rank is not None]
    collectives = _by_collective(nccl or firsts)
    missing: set[int] = set()
    for members in collectives.values():
        ranks = {known.rank for known in members if known.rank is not None}
        if len(ranks) < len(members) or op_label(members[0].event.op or "") in ("send", "recv"):
            continue
        if not nccl:
            # The first gloo rank to give up closes its sockets, and the others report that instead.
            missing |= _missing_from_world(failure, failure.victims)
        elif all(known.event.group_rank == known.rank for known in members) and not failure.log.has_subgroups:
            missing |= _missing_from_world(failure, ranks)
        else:
            missing |= _missing_from_subgroup(members) - failure.victims
    if not _are_few(missing, failure.victims):
        return None
    text = f"{name_ranks(missing)} logged no timeout"
    return Lead(tuple(sorted(missing)), (Evidence.at(firsts[0].sighting, text),), WHOLE_JOB)


def _missing_from_world(failure: Failure, present: set[int]) -> set[int]:
    size = failure.size
    # One rank's timeout says little of the others, unless there is only one other.
    if len(present) < 2 and (failure.stated_size, size) != (2, 2):
        return set()
    # A node with no timeout at all is one whose log is not here, or which was lost.
    width = _node_width(failure)
    firsts = {rank - rank % width for rank in present}
    if len(firsts) * width < size and len(present) < _SMALL_NODE - 1:
        return set()
    missing = {rank for first in firsts for rank in range(first, min(size, first + width))} - failure.victims
    # An odd size that only the highest rank vouches for is more likely an excerpt, with one more rank unseen.
    is_cut = size % 2 and size > max(_SMALL_NODE, failure.stated_size) and missing != {0}
    return missing if _are_few(missing | {size} if is_cut else missing, present) else set()


def _node_width(failure: Failure) -> int:
    """Ranks 5-7 alone are a node of four less one rank only if a launcher shows that nodes are that small."""
    workers = max(failure.workers_of_launchers, default=0)
    starts_midway = any(first % _USUAL_NODE == _SMALL_NODE for first in failure.log.first_ranks())
    return _SMALL_NODE if workers == _SMALL_NODE or (starts_midway and workers < _SMALL_NODE) else _USUAL_NODE


def _missing_from_subgroup(members: list[KnownTimeout]) -> set[int]:
    """A group's global ranks are evenly spaced, so three members show where a gap between them is."""
    places = sorted((known.event.group_rank or 0, known.rank or 0) for known in members)
    if len(places) < 3 or not _is_one_group(members):
        return set()
    (first_place, first_rank), (last_place, last_rank) = places[0], places[-1]
    stride = (last_rank - first_rank) // (last_place - first_place)
    if last_place > 2 * len(places):
        return set()
    expected = {first_rank + (place - first_place) * stride for place in range(last_place + 1)}
    missing = {rank for rank in expected - {rank for _, rank in places} if 0 <= rank < RANKS_PER_JOB}
    return missing if _are_few(missing, places) else set()


def _is_one_group(members: list[KnownTimeout]) -> bool:
    """Timeouts often name no group, and sibling groups count alike. Only even spacing shows that they are one."""
    places = sorted(((known.event.group_rank or 0, known.event.rank) for known in members), key=itemgetter(0))
    if len({place for place, _ in places}) < len(places):
        return False
    ranked = [(place, rank) for place, rank in places if rank is not None]
    if all(place == rank for place, rank in ranked):
        return True
    if len(ranked) < 2:
        return False
    (first_place, first_rank), (last_place, last_rank) = ranked[0], ranked[-1]
    stride = (last_rank - first_rank) // (last_place - first_place)
    named = len(ranked) > 2 or stride == 1 or members[0].group is not None
    return named and stride > 0 and all(rank == first_rank + (place - first_place) * stride for place, rank in ranked)


def _are_few(suspects: Collection[object], waiting: Collection[object]) -> bool:
    """When many ranks look guilty, most of them were waiting elsewhere or were stopped before they could say so."""
    return 0 < len(suspects) <= max(1, len(waiting) // 3)


def _by_collective(timeouts: list[KnownTimeout]) -> dict[tuple[str | None, int | None], list[KnownTimeout]]:
    named = Counter((known.event.seq, known.group) for known in timeouts if known.group is not None)
    groups_at = Counter(seq for seq, _ in named)
    only_group = {seq: group for seq, group in named if groups_at[seq] == 1}
    collectives = defaultdict(list)
    for known in timeouts:
        collectives[known.group or only_group.get(known.event.seq), known.event.seq].append(known)
    return collectives


def _first_of_each_rank(timeouts: list[KnownTimeout]) -> list[KnownTimeout]:
    firsts: dict[tuple[int | None, int | None], KnownTimeout] = {}
    for known in sorted(timeouts, key=lambda known: known.sighting.order):
        firsts.setdefault((known.rank, known.event.group_rank), known)
    return list(firsts.values())


def _who(members: list[KnownTimeout]) -> str:
    ranks = {known.rank for known in members if known.rank is not None}
    return name_ranks(ranks) if ranks else "a rank"


def _call(known: KnownTimeout, sized: bool) -> str:
    return f"{known.event.op} with {known.event.numel} elements" if sized else str(known.event.op)
