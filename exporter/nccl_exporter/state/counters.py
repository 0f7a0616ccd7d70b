"""Keeps the latest sequence numbers that each rank has logged for each process group."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.events.logs import SeqNums
from nccl_exporter.limits import GROUPS_PER_RANK, RANKS_PER_JOB
from nccl_exporter.state.episodes import Episode, Sighting


class KnownCounters(Struct, gc=False):
    event: SeqNums  # with the rank and group resolved
    sighting: Sighting
    episode: Episode | None


class CounterBook:
    def __init__(self) -> None:
        self.dropped = 0
        # Where the global rank is not known, the key is the group rank in a tuple.
        self._by_rank: dict[int | tuple[int | None], tuple[KnownCounters, ...]] = {}
        self._size = 0

    def __iter__(self) -> Iterator[KnownCounters]:
        for groups in self._by_rank.values():
            yield from groups

    def __len__(self) -> int:
        return self._size

    def cut(self, keep: int) -> None:
        self._by_rank = {owner: groups[:1] for owner, groups in islice(self._by_rank.items(), keep)}
        self._size = len(self._by_rank)

    def add(self, event: SeqNums, sighting: Sighting, episode: Episode | None, rank: int | None) -> None:
        owner = (event.group_rank,) if rank is None else rank
        groups = self._by_rank.get(owner, ())
        group = event.group or "0"
        place = next((place for place, known in enumerate(groups) if known.event.group == group), len(groups))
        if place < len(groups):
            known = groups[place]
            if event.failed_seq is None and known.event.failed_seq is not None and known.episode is episode:
                return  # a dump signal, which says less than the watchdog already has
        elif len(groups) < GROUPS_PER_RANK and self._size < RANKS_PER_JOB:
            self._size += 1
        else:
            self.dropped += 1
            return
        if (event.rank, event.group) != (rank, group):
            event = replace(event, rank=rank, group=group)
        latest = KnownCounters(event, sighting, episode)
        self._by_rank[owner] = (*groups[:place], latest, *groups[place + 1 :])
