"""Judges one job by its Flight Recorder dumps. A rank whose dump is missing or stale is never named."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from nccl_exporter import limits
from nccl_exporter.events.logs import Cause, SeqNums
from nccl_exporter.events.recorder import SYNCHRONISING_OPS, GroupRecord, PendingCall, RecorderDump
from nccl_exporter.text import rank_ranges
from nccl_exporter.verdict.waits import Finding, Position, Wait, follow_waits

_WORLD = "0"
_EARLIER_RUN_SECONDS = 3600.0  # Dumps are overwritten in place, so a rank that wrote none may have left an old one.
_EVIDENCE_LINES = 8  # of each kind


class DumpFindings(Struct, frozen=True, kw_only=True):
    cause: Cause
    suspect_ranks: tuple[int, ...] = ()
    seqnums: tuple[SeqNums, ...] = ()
    evidence: tuple[tuple[str, str], ...] = ()  # file and text


def judge_dumps(dumps: Sequence[RecorderDump]) -> DumpFindings:
    job = _Job(dumps)
    seqnums = tuple(
        SeqNums(rank=dump.rank, group=group.name, last_enqueued=group.enqueued, last_completed=group.completed)
        for dump in job.dumps
        for group in dump.groups
        if group.name is not None and group.enqueued is not None
    )
    if not job.waiting:
        return DumpFindings(cause=Cause.NONE, seqnums=seqnums)
    finding = follow_waits([job.position(rank, dump) for rank, dump in job.ranked.items()])
    suspects = finding.suspects if job.is_certain(finding) else ()
    evidence = (
        *islice(_conclusions(job, finding, suspects), _EVIDENCE_LINES),
        *islice(_waits(job), _EVIDENCE_LINES),
        *_gaps(job),
    )
    cause = Cause.COLLECTIVE_MISMATCH if finding.kind in ("mismatch", "cycle") else Cause.COLLECTIVE_TIMEOUT
    return DumpFindings(cause=cause, suspect_ranks=suspects, seqnums=seqnums, evidence=evidence)


def _key(group: GroupRecord) -> str:
    """Groups that were split from one parent can share a name, but never a member."""
    return f"{group.name} from {group.members[0]}" if group.members and group.name != _WORLD else str(group.name)


class _Job:
    def __init__(self, dumps: Sequence[RecorderDump]) -> None:
        newest = max((dump.last_call_time or 0.0 for dump in dumps), default=0.0)
        recent = [dump for dump in dumps if (dump.last_call_time or newest) >= newest - _EARLIER_RUN_SECONDS]
        recent.sort(key=lambda dump: (dump.rank or 0, dump.last_call_time or 0.0))
        self.ranked = {dump.rank: dump for dump in recent if dump.rank is not None}
        self.dumps = [*self.ranked.values(), *(dump for dump in recent if dump.rank is None)]
        self.all_joined: dict[str, int] = defaultdict(int)
        self.members: dict[str, Sequence[int]] = {}
        for group in (group for dump in self.dumps for group in dump.groups if group.name is not None):
            self.all_joined[_key(group)] = max(self.all_joined[_key(group)], group.all_joined)
            self.members[_key(group)] = group.members or self.members.get(_key(group), ())
        known = (*self.ranked, *(max(members) for members in self.members.values() if members))
        sizes = (*(rank + 1 for rank in known), *(dump.least_world_size for dump in self.dumps))
        self.members[_WORLD] = range(max(sizes, default=0))
        self.waiting = [(dump, group, call) for dump in self.dumps for group, call in self._calls(dump)]
        self._blocked = {_key(group) for _, group, call in self.waiting if call.op in SYNCHRONISING_OPS}
        self.idle = {rank for rank, dump in self.ranked.items() if self._is_idle(dump)}
        self.missing = [rank for rank in self.members[_WORLD][: limits.RANKS_PER_JOB] if rank not in self.ranked]

    def position(self, rank: int, dump: RecorderDump) -> Position:
        enqueued, completed = {}, {}
        for group in dump.groups:
            if group.name is not None and group.enqueued is not None and group.completed is not None:
                completed[_key(group)] = group.completed
                if group.from_entries:
                    enqueued[_key(group)] = group.enqueued
            elif group.members and not group.from_entries and _key(group) in self._blocked:
                completed[_key(group)] = 0  # It has no record of a collective that cannot end without it.
        waits = []
        for group, call in self._calls(dump):
            waits += [Wait(op=call.op, peer=peer) for peer in call.peers]
            if group.name is not None and call.seq is not None:
                waits.append(Wait(op=call.op, group=_key(group), seq=call.seq, shape=call.shape))
        halted = rank in self.idle
        return Position(rank=rank, enqueued=enqueued, completed=completed, waits=tuple(waits), halted=halted)

    def is_certain(self, finding: Finding) -> bool:
        if finding.kind == "mismatch":  # The ranks without a dump might all side with the odd ones.
            agreeing = len(finding.involved) - len(finding.suspects)
            return 2 * agreeing > len(self.members.get(finding.group or "", ()))
        if len(self.idle) == 1 and not self.missing:
            return True  # Every other rank is seen to wait.
        counted = {call.seq for _, group, call in self.waiting if group.name == _WORLD and not group.from_entries}
        hidden_transfers = len(counted) > 1 or any(self.ranked[rank].has_unrecorded_calls for rank in finding.suspects)
        # Of a batch's peers, some may have done their part.
        batched = {peer for _, _, call in self.waiting if len(call.peers) > 1 for peer in call.peers}
        return not hidden_transfers and batched.isdisjoint(finding.suspects)

    def _calls(self, dump: RecorderDump) -> Iterator[tuple[GroupRecord, PendingCall]]:
        """What a rank waits in, but for a collective that another dump shows to be over."""
        for group in dump.groups:
            for call in group.pending:
                if call.seq is None or call.seq > self.all_joined.get(_key(group), 0):
                    yield group, call

    def _is_idle(self, dump: RecorderDump) -> bool:
        """Waiting in nothing, and not overtaken: no rank has finished a collective that this one had yet to join."""
        return any(group.enqueued is not None or group.from_entries for group in dump.groups) and not any(
            group.pending or (group.enqueued is not None and group.enqueued < self.all_joined.get(_key(group), 0))
            for group in dump.groups
        )


def _conclusions(job: _Job, finding: Finding, suspects: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if finding.kind == "root":
        for rank in finding.suspects:
            if suspects:
                yield job.ranked[rank].file, f"rank {rank} is in no collective, and never started the awaited one"
            else:
                yield job.ranked[rank].file, f"rank {rank} is behind, but a send or receive may be holding it up"
    elif finding.involved:
        ranks = _ranks(finding.involved)
        if finding.kind == "mismatch":
            text = f"{ranks} do not agree on what collective {finding.seq} is"
        else:
            text = f"{ranks} wait for each other, having called their groups in different orders"
        yield job.ranked[(suspects or finding.involved)[0]].file, text


def _waits(job: _Job) -> Iterator[tuple[str, str]]:
    alike: dict[tuple[str, str | None, PendingCall], list[RecorderDump]] = defaultdict(list)
    for dump, group, call in job.waiting:
        alike[_key(group), group.name, call].append(dump)
    for (_, name, call), dumps in sorted(alike.items(), key=lambda item: -len(item[1])):
        ranks = [dump.rank for dump in dumps if dump.rank is not None]
        words = [_ranks(ranks), "wait in" if len(ranks) > 1 else "waits in", call.op or "operation"]
        words += [] if call.seq is None else [str(call.seq)]
        words += [f"({call.shape})"] if call.shape else []
        words += [f"with {_ranks(call.peers)}"] if call.peers else []
        yield dumps[0].file, " ".join([*words, "of a subgroup" if name is None else f"of group {name}"])


def _gaps(job: _Job) -> Iterator[tuple[str, str]]:
    if job.missing:
        yield job.dumps[0].file, f"no dump from this run for {_ranks(job.missing)}; a dead or frozen rank writes none"
    if unranked := next((dump for dump in job.dumps if dump.rank is None), None):
        yield unranked.file, "the file's name does not tell its rank; name it like trace_rank_3"


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {rank_ranges(ranks)}" if ranks else "a rank"
