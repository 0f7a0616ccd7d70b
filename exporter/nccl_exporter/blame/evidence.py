"""What is known of a job, or of the part of it that is in sight."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.positions import Collective, Position, Wait


class Sign(StrEnum):
    """The package's docstring says what each is worth."""

    WAITING = "waiting"
    HALTED = "halted"
    IDLE = "idle"
    ANSWERED = "answered"
    FINISHED = "finished"
    SILENT = "silent"
    EXCUSED = "excused"
    AT_FAULT = "at_fault"  # the job's first failure is its own
    # Of a waiting rank.
    STARTED = "started"  # its GPU has started an operation that is unfinished
    UNSTARTED = "unstarted"  # timing is on, and its GPU has started none of them
    UNWATCHED = "unwatched"  # nothing counts its completions any more
    # Of a rank with no operation pending.
    COMPUTING = "computing"  # its GPU works: an evaluation, a hung kernel, or a wait that no recorder sees
    SPINNING = "spinning"  # besides, its GPU is fully busy and its host has not left one call
    # Of a rank that has yet to complete anything.
    CONNECTING = "connecting"  # it is in the rendezvous or its first collective
    LATE = "late"  # it has not got there


class Exit(Struct, frozen=True, gc=False):
    at: float  # Unix time, by its node's clock
    code: int | None = None  # negative for a signal


class RankEvidence(Struct, frozen=True, kw_only=True, gc=False):
    rank: int
    node: str = ""
    signs: frozenset[Sign] = frozenset()
    # By group. None where the rank has no numbers at all, so that it may be behind in any.
    positions: Mapping[str, Position] | None = {}
    waits: tuple[Wait, ...] = ()  # the oldest of each group. A rank can be WAITING in something that is not seen.
    held: tuple[Collective, ...] = ()  # unfinished and synchronising, the oldest two of each group
    exit: Exit | None = None
    quiet_since: float | None = None  # its last progress or call, by its node's clock
    gpu_uuid: str = ""

    @property
    def waits_unseen(self) -> bool:
        return Sign.WAITING in self.signs and not any(wait.is_visible for wait in self.waits)

    def shows(self, sign: Sign) -> bool:
        """Whether it bears a sign that tells against it, with nothing to say that it was waiting."""
        return sign in self.signs and Sign.EXCUSED not in self.signs and Sign.WAITING not in self.signs


class Charge(StrEnum):
    LATE = "late"  # it never joined the collective
    DIFFERS = "differs"  # it is the first whose call is not the accuser's
    NO_START = "no_start"  # it never sent what the accuser needed in order to connect


class Accusation(Struct, frozen=True, gc=False):
    by: int | None
    against: int
    charge: Charge


class JobEvidence(Struct, frozen=True, kw_only=True):
    """Of one attempt of one job. A rank below `world_size` that is not in `ranks` is out of sight."""

    ranks: tuple[RankEvidence, ...] = ()
    world_size: int = 0
    size_is_sure: bool = True  # otherwise the job may have more ranks
    mixes_worlds: bool = False  # several jobs share the name, so no two ranks can be compared
    group_sizes: Mapping[str, int] = {}
    stray_waits: tuple[Wait, ...] = ()  # of ranks whose numbers are not known
    accusations: tuple[Accusation, ...] = ()
    breakdowns: Mapping[str, tuple[Breakdown, ...]] = {}  # by node, of any age
    watched_since: Mapping[str, float] = {}  # by node: an earlier breakdown may have been missed
    failure: Cause = Cause.NONE  # the first thing to go wrong, where the job has failed

    @property
    def unseen(self) -> int:
        return max(self.world_size - len(self.ranks), 0)

    @property
    def waiting(self) -> int:
        return sum(Sign.WAITING in rank.signs for rank in self.ranks)

    def all_but_one(self, *signs: Sign) -> RankEvidence | None:
        """The one rank that bears none of these signs, if every other is in sight and bears one."""
        rest = [rank for rank in self.ranks if rank.signs.isdisjoint(signs)]
        return rest[0] if len(rest) == 1 < len(self.ranks) and not self.unseen else None

    def join(*parts: "JobEvidence") -> "JobEvidence":
        """Several nodes' evidence, or several kinds of evidence about the same ranks."""
        ranks: dict[int, RankEvidence] = {}
        group_sizes: dict[str, int] = {}
        for part in parts:
            for rank in part.ranks:
                ranks[rank.rank] = _both(ranks[rank.rank], rank) if rank.rank in ranks else rank
            for group, size in part.group_sizes.items():
                group_sizes[group] = max(size, group_sizes.get(group, 0))
        return JobEvidence(
            ranks=tuple(ranks.values()),
            world_size=max((part.world_size for part in parts), default=0),
            size_is_sure=any(part.size_is_sure for part in parts),
            mixes_worlds=_mix_worlds(parts),
            group_sizes=group_sizes,
            stray_waits=tuple(chain.from_iterable(part.stray_waits for part in parts)),
            accusations=tuple(chain.from_iterable(part.accusations for part in parts)),
            breakdowns={node: found for part in parts for node, found in part.breakdowns.items()},
            watched_since={node: since for part in parts for node, since in part.watched_since.items()},
            failure=next((part.failure for part in parts if part.failure is not Cause.NONE), Cause.NONE),
        )


def _mix_worlds(parts: Sequence[JobEvidence]) -> bool:
    """Nodes hold different ranks of one world. Evidence that names no node may repeat a rank, or guess the size."""
    node_of: dict[int, str] = {}
    sizes = set()
    for part in parts:
        for rank in part.ranks:
            if rank.node and not rank.exit:
                sizes.add(part.world_size)
                if node_of.setdefault(rank.rank, rank.node) != rank.node:
                    return True
    return len(sizes) > 1 or any(part.mixes_worlds for part in parts)


def _both(first: RankEvidence, second: RankEvidence) -> RankEvidence:
    """Where the two differ on a detail, the first is believed."""
    told = {(wait.group, wait.seq) for wait in first.waits if wait.op and wait.seq is not None}
    more = [wait for wait in second.waits if (wait.op or not first.waits) and (wait.group, wait.seq) not in told]
    sizes = {(wait.group, wait.seq, wait.op): wait.elements for wait in second.waits if wait.elements is not None}
    waits = [
        wait if wait.elements is not None else replace(wait, elements=sizes.get((wait.group, wait.seq, wait.op)))
        for wait in first.waits
    ]
    has_numbers = first.positions is not None or second.positions is not None
    return RankEvidence(
        rank=first.rank,
        node=first.node or second.node,
        signs=first.signs | second.signs,
        positions={**(second.positions or {}), **(first.positions or {})} if has_numbers else None,
        waits=(*waits, *more),
        held=first.held or second.held,
        exit=first.exit or second.exit,
        quiet_since=first.quiet_since or second.quiet_since,
        gpu_uuid=first.gpu_uuid or second.gpu_uuid,
    )


def start_signs(waits: Sequence[Wait]) -> set[Sign]:
    """One wait of which it is not known may be the very one that the GPU has started."""
    starts = {wait.started for wait in waits}
    return {Sign.STARTED} if True in starts else {Sign.UNSTARTED} if starts == {False} else set()
