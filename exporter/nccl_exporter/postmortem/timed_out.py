"""Works out which collective each timeout was in. A line seldom names its group, and never gives the group's size."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import itemgetter

from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.positions import WORLD, Wait, group_key
from nccl_exporter.postmortem.failure import Failure
from nccl_exporter.state.timeouts import KnownTimeout

# Members of these may pass different sizes.
_UNEVEN = ("all_to_all", "gather", "scatter", "other")
TRANSFERS = ("send", "recv")


def label_of(known: KnownTimeout) -> str:
    return op_label(known.event.op or "")


def by_collective(timeouts: list[KnownTimeout]) -> dict[tuple[str | None, int | None], list[KnownTimeout]]:
    named = Counter((known.event.seq, known.group) for known in timeouts if known.group is not None)
    groups_at = Counter(seq for seq, _ in named)
    only_group = {seq: group for seq, group in named if groups_at[seq] == 1}
    collectives = defaultdict(list)
    for known in timeouts:
        collectives[known.group or only_group.get(known.event.seq), known.event.seq].append(known)
    return collectives


def first_of_each_rank(timeouts: list[KnownTimeout]) -> list[KnownTimeout]:
    """On nccl2, where a rank times out in several groups at once, its first in each."""
    firsts: dict[tuple[int | None, int | None, str | None], KnownTimeout] = {}
    for known in sorted(timeouts, key=lambda known: known.sighting.order):
        group = known.group if known.event.is_of_nccl2 else None
        firsts.setdefault((known.rank, known.event.group_rank, group), known)
    return list(firsts.values())


def spacing(members: list[KnownTimeout]) -> tuple[int, int] | None:
    """The group's first global rank and its stride. Sibling groups count alike; only even spacing shows them as one."""
    places = sorted(((known.event.group_rank or 0, known.rank) for known in members), key=itemgetter(0))
    if len({place for place, _ in places}) < len(places):
        return None
    ranked = [(place, rank) for (place, rank) in places if rank is not None]
    if all(place == rank for place, rank in ranked):
        return 0, 1
    if len(ranked) < 2:
        return None
    (first_place, first_rank), (last_place, last_rank) = ranked[0], ranked[-1]
    stride = (last_rank - first_rank) // (last_place - first_place)
    first = first_rank - first_place * stride
    named = len(ranked) > 2 or stride == 1 or members[0].group is not None
    return (
        (first, stride)
        if named and stride > 0 and all(rank == first + place * stride for place, rank in ranked)
        else None
    )


def collective_waits(failure: Failure) -> Iterator[tuple[KnownTimeout, Wait, int | None]]:
    """Each timeout that is known to be in a collective of one group, with that group's size where it can be told."""
    for (name, seq), members in by_collective(failure.timeouts).items():
        labels = set(map(label_of, members))
        # A batch of sends and receives is `coalesced` too, and has a count of its own.
        is_collective = labels.isdisjoint((*TRANSFERS, "other")) and ("coalesced" not in labels or len(labels) == 1)
        if seq is None or not is_collective or not (spaced := spacing(members)):
            continue
        is_world = name == WORLD or (name is None and spaced == (0, 1) and not failure.log.has_subgroups)
        key = WORLD if is_world else group_key(name or f"unnamed-stride-{spaced[1]}", spaced[0])
        size = _size(failure, members, is_world)
        for known in members:
            label, timeout = label_of(known), known.event.timeout_ms
            elements = None if label in _UNEVEN else known.event.numel
            yield known, Wait(op=label, group=key, seq=seq, elements=elements, timeout=timeout and timeout / 1e3), size


def _size(failure: Failure, members: list[KnownTimeout], is_world: bool) -> int | None:
    if is_world and failure.log.world_size:
        return failure.size
    if not failure.whole_job:
        return None
    least = max(failure.size if is_world else 0, *((known.event.group_rank or 0) + 1 for known in members))
    # An odd size that only the highest rank vouches for is more likely an excerpt, with one more rank unseen.
    return least if is_world and least == failure.stated_size else least + least % 2


def describe_work(known: KnownTimeout) -> str:
    event = known.event
    name = event.op or ("a gloo operation" if event.group_rank is None else "a collective")
    return name if event.seq is None else f"{name} {event.seq}"
