"""One job's Flight Recorder dumps, as evidence. A rank whose dump is missing or stale is out of sight."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nccl_exporter import limits
from nccl_exporter.blame.evidence import JobEvidence, RankEvidence, Sign, start_signs
from nccl_exporter.events.logs import SeqNums
from nccl_exporter.events.positions import SYNCHRONISING_OPS, WORLD, Position, Wait
from nccl_exporter.events.recorder import GroupRecord, RecorderDump
from nccl_exporter.postmortem.stale_dumps import sort_out


class Dumps:
    def __init__(self, dumps: Sequence[RecorderDump]) -> None:
        recent, self.set_aside = sort_out(dumps)
        recent.sort(key=lambda dump: (dump.rank or 0, dump.last_call_time or 0.0))
        self.ranked = {dump.rank: dump for dump in recent if dump.rank is not None}
        self.all = [*self.ranked.values(), *(dump for dump in recent if dump.rank is None)]
        self._all_joined: dict[str | None, int] = defaultdict(int)
        members: dict[str, Sequence[int]] = {}
        for group in (group for dump in self.all for group in dump.groups):
            if group.key is not None:
                self._all_joined[group.key] = max(self._all_joined[group.key], group.all_joined)
                members[group.key] = group.members or members.get(group.key, ())
        known = (*self.ranked, *(max(ranks) for ranks in members.values() if ranks))
        self._world_size = max(
            (*(rank + 1 for rank in known), *(dump.least_world_size for dump in self.all)), default=0
        )
        self._size_is_sure = bool(members.get(WORLD))
        self.listed_sizes = {key: len(ranks) for key, ranks in members.items() if ranks}
        self.waiting = [(dump, wait) for dump in self.all for wait in self._waits(dump)]
        self._blocked = {wait.group for _, wait in self.waiting if wait.op in SYNCHRONISING_OPS}
        # Status counters that disagree on the collective show that sends and receives have moved them.
        self._hides_transfers = len({wait.seq for _, wait in self.waiting if wait.group == WORLD and not wait.op}) > 1
        self.missing = [rank for rank in range(min(self._world_size, limits.RANKS_PER_JOB)) if rank not in self.ranked]

    def evidence(self) -> JobEvidence:
        return JobEvidence(
            ranks=tuple(self._rank(rank, dump) for rank, dump in self.ranked.items()),
            world_size=self._world_size,
            size_is_sure=self._size_is_sure,
            group_sizes=self.listed_sizes | {WORLD: self._world_size},
            dumps_wait=bool(self.waiting),
        )

    def seqnums(self) -> list[SeqNums]:
        return [
            SeqNums(rank=dump.rank, group=group.name, last_enqueued=at.enqueued, last_completed=at.completed)
            for dump in self.all
            for group in dump.groups
            if group.name is not None and (at := group.position).enqueued is not None
        ]

    def _rank(self, rank: int, dump: RecorderDump) -> RankEvidence:
        waits = tuple(self._waits(dump))
        signs: set[Sign] = set()
        if waits:
            signs |= {Sign.WAITING, *start_signs(waits)}
        elif self._is_idle(dump):
            signs.add(Sign.IDLE if self._hides_transfers or dump.has_unrecorded_calls else Sign.HALTED)
        positions = {group.key: at for group in dump.groups if group.key is not None and (at := self._position(group))}
        return RankEvidence(
            rank=rank,
            signs=frozenset(signs),
            positions=positions,
            waits=waits,
            held=tuple((group.key, seq) for group in dump.groups if group.key is not None for seq in group.held),
            quiet_since=dump.last_call_time,
        )

    def _position(self, group: GroupRecord) -> Position | None:
        if group.position.completed is not None:
            return group.position if group.from_entries else Position(completed=group.position.completed)
        # It has no record of a collective that cannot end without it.
        return (
            Position(completed=0) if group.members and not group.from_entries and group.key in self._blocked else None
        )

    def _waits(self, dump: RecorderDump) -> Iterator[Wait]:
        """What a rank waits in, but for a collective that another dump shows to be over."""
        for group in dump.groups:
            for wait in group.waits:
                if wait.seq is None or wait.seq > self._all_joined.get(group.key, 0):
                    yield wait

    def _is_idle(self, dump: RecorderDump) -> bool:
        used = [group for group in dump.groups if group.position.enqueued is not None or group.from_entries]
        return bool(used) and not any(group.waits for group in used)
