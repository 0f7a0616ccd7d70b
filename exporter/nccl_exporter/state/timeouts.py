"""Counts each timeout once, however often and wherever it is printed."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from nccl_exporter.events.logs import Clock, SeqNums, Timeout
from nccl_exporter.limits import RANKS_PER_JOB
from nccl_exporter.state.episodes import Episode, Sighting

# Old versions of PyTorch print one for every queued operation.
_KEPT_PER_RANK = 256
_Work = tuple[int | None, int | None, str | None]  # group rank, sequence number, operation


class KnownTimeout(Struct, gc=False):
    event: Timeout
    sighting: Sighting
    episode: Episode
    exits_before: int
    rank: int | None  # global; it may be assumed, where `event.rank` is None
    group: str | None


class TimeoutBook:
    def __init__(self) -> None:
        self.counts: Counter[int | None] = Counter()
        self.dropped = 0
        # Where the global rank is not printed, the key is the group rank in a tuple.
        self._by_rank: dict[int | tuple[int | None], dict[_Work, KnownTimeout]] = {}
        self._by_work: dict[_Work, KnownTimeout] = {}
        self._size = 0

    def __iter__(self) -> Iterator[KnownTimeout]:
        for known in self._by_rank.values():
            yield from known.values()

    def repeated(self, event: Timeout, sighting: Sighting, episode: Episode | None) -> bool:
        """Whether the same rank has timed out on the same operation in an earlier run."""
        known = self._find(event)
        return known is not None and _is_another(known, event, sighting, episode)

    def add(self, event: Timeout, sighting: Sighting, episode: Episode, rank: int | None) -> bool:
        """Returns whether the timeout is new."""
        work = event.group_rank, event.seq, event.op
        known = self._find(event)
        is_new = known is None or _is_another(known, event, sighting, episode)
        group = event.group
        if known and not is_new:
            group = known.group = known.group or group
            if event.rank is None or known.event.rank is not None:
                return False
            # A reprint with no prefix came first.
            del self._by_rank[event.group_rank,][work]
            self._size -= 1
        self.counts[rank] += is_new
        if self._size >= RANKS_PER_JOB and known is None:
            self.dropped += 1
            self._forget_oldest(next(iter(self._by_rank)))
        owner = (event.group_rank,) if event.rank is None else event.rank
        kept = self._by_rank.setdefault(owner, {})
        self._size += work not in kept
        kept[work] = self._by_work[work] = KnownTimeout(event, sighting, episode, len(episode.exits), rank, group)
        if len(kept) > _KEPT_PER_RANK:
            self._forget_oldest(owner)
        return is_new

    def name_group(self, counters: SeqNums) -> None:
        """The first print of a timeout names no group, but the counters that follow it do."""
        kept = self._by_rank.get((counters.group_rank,) if counters.rank is None else counters.rank)
        if kept:
            known = kept[next(reversed(kept))]
            if (known.event.seq, known.event.group_rank) == (counters.failed_seq, counters.group_rank):
                known.group = known.group or counters.group

    def _find(self, event: Timeout) -> KnownTimeout | None:
        work = event.group_rank, event.seq, event.op
        known = self._by_work.get(work)
        if known is None or event.rank is None:
            return known
        own = self._by_rank.get(event.rank)
        if own and work in own:
            return own[work]
        return known if known.event.rank is None and known.event.elapsed_ms == event.elapsed_ms else None

    def _forget_oldest(self, owner: int | tuple[int | None]) -> None:
        kept = self._by_rank[owner]
        if kept:
            work = next(iter(kept))
            if kept.pop(work) is self._by_work.get(work):
                del self._by_work[work]
            self._size -= 1
        if not kept:
            del self._by_rank[owner]


def _is_another(known: KnownTimeout, event: Timeout, sighting: Sighting, episode: Episode | None) -> bool:
    if event.reprint:
        return False
    earlier = known.event
    same_duration = event.elapsed_ms == earlier.elapsed_ms
    gap = sighting.seconds_after(known.sighting)
    if sighting.file != known.sighting.file:
        # A copy in another file may be dated in another zone, or read late.
        if event.elapsed_ms is not None:
            return not same_duration and event.seq is not None and gap is not None and abs(gap) > 5
        return gap is not None and sighting.clock is Clock.OBSERVED and gap > max(5, (event.timeout_ms or 0) / 1000)
    if episode is not known.episode or episode.resumed:
        return True
    if earlier.reprint:
        return False
    if len(episode.exits) > known.exits_before and (event.rank is not None or not same_duration):
        return True
    if gap is None or event.seq is None:
        return gap is not None and gap > max(5, (event.timeout_ms or 0) / 1000)
    # Two prints are of one operation if they agree on when it began.
    return abs(gap - ((event.elapsed_ms or 0) - (earlier.elapsed_ms or 0)) / 1000) > 5
