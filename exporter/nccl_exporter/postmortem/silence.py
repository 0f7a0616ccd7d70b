"""What only a log can tell: which ranks would have timed out too, had they been waiting, and which had finished."""

from collections.abc import Collection

from nccl_exporter.limits import RANKS_PER_JOB
from nccl_exporter.postmortem.failure import Failure
from nccl_exporter.postmortem.timed_out import TRANSFERS, by_collective, first_of_each_rank, label_of, spacing
from nccl_exporter.state.timeouts import KnownTimeout

_SMALL_NODE, _USUAL_NODE = 4, 8


def finished_ranks(failure: Failure) -> set[int]:
    """Those that reached the end of their program about one timeout before the others gave up."""
    if not failure.timeouts:
        return set()
    first = min(failure.timeouts, key=lambda known: known.sighting.order)
    waited = (first.event.timeout_ms or 0) / 1000
    return {
        rank
        for rank, sighting in failure.log.done_ranks.items()
        if first.sighting.follows(sighting) and (first.sighting.seconds_after(sighting) or 0) < 2 * waited + 60
    }


def silent_ranks(failure: Failure) -> set[int]:
    """Those missing from the ranks that timed out together, where the logs would have held their lines."""
    if not failure.whole_job or failure.log.is_abridged:
        return set()
    firsts = first_of_each_rank(failure.timeouts)
    nccl = [known for known in firsts if known.event.group_rank is not None]
    missing: set[int] = set()
    for members in by_collective(nccl or firsts).values():
        ranks = {known.rank for known in members if known.rank is not None}
        if len(ranks) < len(members) or label_of(members[0]) in TRANSFERS:
            continue
        if not nccl:
            # The first gloo rank to give up closes its sockets, and the others report that instead.
            missing |= _missing_from_world(failure, failure.victims)
        elif all(known.event.group_rank == known.rank for known in members) and not failure.log.has_subgroups:
            missing |= _missing_from_world(failure, ranks)
        else:
            missing |= _missing_from_subgroup(members)
    if any(known.event.is_of_nccl2 for known in nccl):
        # It does not say what timed out. The stages of a pipeline give up one by one, so several may not have yet.
        missing -= failure.victims
        return missing if len(missing) == 1 else set()
    return missing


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
    return missing if _is_a_gap(missing | {size} if is_cut else missing, present) else set()


def _node_width(failure: Failure) -> int:
    """Ranks 5-7 alone are a node of four less one rank only if a launcher shows that nodes are that small."""
    workers = max(failure.workers_of_launchers, default=0)
    starts_midway = any(first % _USUAL_NODE == _SMALL_NODE for first in failure.log.first_ranks())
    return _SMALL_NODE if workers == _SMALL_NODE or (starts_midway and workers < _SMALL_NODE) else _USUAL_NODE


def _missing_from_subgroup(members: list[KnownTimeout]) -> set[int]:
    """A group's global ranks are evenly spaced, so three members show where a gap between them is."""
    last_place = max(known.event.group_rank or 0 for known in members)
    if len(members) < 3 or last_place > 2 * len(members) or not (spaced := spacing(members)):
        return set()
    expected = {spaced[0] + place * spaced[1] for place in range(last_place + 1)}
    missing = {rank for rank in expected - {known.rank for known in members} if 0 <= rank < RANKS_PER_JOB}
    return missing if _is_a_gap(missing, members) else set()


def _is_a_gap(missing: Collection[object], present: Collection[object]) -> bool:
    """With more than this missing, the log is an excerpt, and tells nothing of who was silent."""
    return len(missing) <= max(1, len(present) // 3)
