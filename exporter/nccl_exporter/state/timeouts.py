"""Counts each timeout once, however often and wherever it is printed."""

from collections import Counter
from collections.abc import Container, Iterator

from msgspec import Struct

from nccl_exporter.events.logs import Clock, SeqNums, Timeout
from nccl_exporter.limits import RANKS_PER_JOB
from nccl_exporter.parsers.log_paths import Attempt
from nccl_exporter.state.episodes import Episode, Sighting

_KEPT_PER_RANK = 256  # Old versions of PyTorch print one for every queued operation.
_SAME_START_SECONDS = 5
_ZONE_STEP_SECONDS = 900
Work = tuple[int | None, int | None, str | None]  # group rank, sequence number, and the operation or else the group
_Owner = int | tuple[int | None]  # where the global rank is not printed, the group rank in a tuple


def work_of(event: Timeout) -> Work:
    if event.group_rank is None and event.rank is None:
        return None, event.local_rank, None  # gloo numbers nothing, so only this tells two workers apart
    return event.group_rank, event.seq, event.op or event.group


def _mark(event: Timeout) -> int:
    return ((event.seq or 0) + 31 * (event.elapsed_ms or 0)) % 255 + 1


class KnownTimeout(Struct, gc=False):
    event: Timeout
    sighting: Sighting
    episode: Episode
    exits_before: int
    rank: int | None  # global; it may be assumed, where `event.rank` is None
    group: str | None
    is_counted: bool = True  # nccl2 reports one stall of a rank in each of its groups, and only the first counts

    def is_printed_again_by(self, event: Timeout, sighting: Sighting, episode: Episode | None, run: Attempt) -> bool:
        """Or else the same rank has timed out on the same operation in a later run."""
        earlier, same_file = self.event, sighting.file == self.sighting.file
        if event.reprint:
            return True
        if run.launcher == self.episode.attempt.launcher and run != self.episode.attempt:
            return False
        if same_file and (episode is not self.episode or self.episode.resumed):
            return False
        if earlier.reprint:
            return True
        same_duration = event.elapsed_ms == earlier.elapsed_ms
        if same_file and len(self.episode.exits) > self.exits_before and (event.rank is not None or not same_duration):
            return False
        if event.seq is not None and event.clock and event.clock is earlier.clock and event.time and earlier.time:
            # Two prints are of one operation if they agree on when it began. Another file may use another zone.
            shift = abs(event.time - earlier.time - ((event.elapsed_ms or 0) - (earlier.elapsed_ms or 0)) / 1000)
            if not same_file and same_duration:
                shift = min(shift % _ZONE_STEP_SECONDS, -shift % _ZONE_STEP_SECONDS)
            return shift <= _SAME_START_SECONDS
        if not same_file and same_duration and (event.elapsed_ms is not None or sighting.clock is not Clock.OBSERVED):
            return True
        # No rank can time out twice within one timeout.
        return (sighting.seconds_after(self.sighting) or 0) <= max(_SAME_START_SECONDS, (event.timeout_ms or 0) / 1000)


class TimeoutBook:
    def __init__(self) -> None:
        self.counts: dict[int | None, int] = {}
        self.dropped = 0
        self._by_rank: dict[_Owner, dict[Work, KnownTimeout]] = {}
        self._by_work: dict[Work, KnownTimeout] = {}
        self._size = 0
        # Once timeouts have been cut: for each rank, a mark of its last one, so that no reprint of it is counted.
        self.marks = bytearray()

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[KnownTimeout]:
        for known in self._by_rank.values():
            yield from known.values()

    def find(self, event: Timeout, work: Work) -> KnownTimeout | None:
        """An earlier timeout of the same rank on the same operation."""
        known = self._by_work.get(work)
        if known is None or event.rank is None:
            return known
        own = self._by_rank.get(event.rank)
        if own and work in own:
            return own[work]
        return known if known.event.rank is None and known.event.elapsed_ms == event.elapsed_ms else None

    def cut(self, keep: int, counted_ranks: Container[int]) -> None:
        """The other ranks' counts go to those of no rank."""
        known = list(self)
        self._by_rank, self._by_work, self._size = {}, {}, 0
        for each in known[:keep]:
            self._keep(each, work_of(each.event))
        for each in known[keep:]:
            if (rank := each.rank) is not None and 0 <= rank < RANKS_PER_JOB:
                self.marks.extend(bytes(max(rank + 1 - len(self.marks), 0)))
                self.marks[rank] = _mark(each.event)
        counts: Counter[int | None] = Counter()
        for owner, count in self.counts.items():
            counts[owner if owner is not None and owner in counted_ranks else None] += count
        self.counts = dict(counts)

    def repeats_one_cut(self, event: Timeout) -> bool:
        rank = event.group_rank if event.rank is None else event.rank
        mark = self.marks[rank] if rank is not None and 0 <= rank < len(self.marks) else 0
        return bool(mark) and (event.reprint or mark == _mark(event))

    def add(self, event: Timeout, work: Work, sighting: Sighting, episode: Episode, rank: int | None) -> None:
        is_counted = event.op is not None or not self._is_another_group_of_one_stall(event, episode)
        self.counts[rank] = self.counts.get(rank, 0) + is_counted
        self._keep(KnownTimeout(event, sighting, episode, len(episode.exits), rank, event.group, is_counted), work)

    def _is_another_group_of_one_stall(self, event: Timeout, episode: Episode) -> bool:
        if not event.is_of_nccl2 or event.rank is None:
            return False
        earlier = self._by_rank.get(event.rank, {}).values()
        return any(known.episode is episode and known.event.is_of_nccl2 for known in earlier)

    def complete(self, known: KnownTimeout, event: Timeout) -> None:
        """Take from a second print what the first one lacked."""
        known.group = known.group or event.group
        if known.event.rank is None and event.rank is not None:
            self._forget((event.group_rank,), work_of(known.event))
            known.event, known.rank = event, event.rank
            self._keep(known, work_of(event))
        elif known.event.timeout_ms is None and event.rank == known.event.rank:
            known.event = event

    def name_group(self, counters: SeqNums) -> None:
        """The first print of a timeout names no group, but the counters that follow it do."""
        kept = self._by_rank.get((counters.group_rank,) if counters.rank is None else counters.rank)
        if kept:
            known = kept[next(reversed(kept))]
            if (known.event.seq, known.event.group_rank) == (counters.failed_seq, counters.group_rank):
                known.group = known.group or counters.group

    def _keep(self, known: KnownTimeout, work: Work) -> None:
        event = known.event
        owner = (event.group_rank,) if event.rank is None else event.rank
        kept = self._by_rank.get(owner)
        if kept is None:
            kept = self._by_rank[owner] = {}
        if work not in kept:
            if len(kept) >= _KEPT_PER_RANK:
                self._forget(owner, next(iter(kept)))
            elif self._size >= RANKS_PER_JOB:
                self.dropped += 1
                return
            self._size += 1
        kept[work] = self._by_work[work] = known

    def _forget(self, owner: _Owner, work: Work) -> None:
        if self._by_rank[owner].pop(work) is self._by_work.get(work):
            del self._by_work[work]
        self._size -= 1
