"""What is known of a job, or of the part of it that is in sight."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from itertools import chain
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.pace import RankPace
from nccl_exporter.events.positions import Collective, Position, Wait
from nccl_exporter.events.probe import Frame, Group, RankNumber, RecorderTrouble, Seconds, surely_moved_at
from nccl_exporter.events.ranks import Basis, RankState
from nccl_exporter.events.schedulers import Allocation


class Sign(StrEnum):
    """What a rank shows once it makes no progress. The package's docstring says what each is worth."""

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


# Ranks with these signs wait only if some rank is seen to hold them up.
UNSURE_WAITS = frozenset({Sign.SPINNING, Sign.CONNECTING})


class Assumption(StrEnum):
    """What a suspect from logs may rest on. Each follows "assuming that"."""

    WHOLE_OUTPUT = "these files hold the output of every rank on the nodes that they cover"
    EVERY_RANK = "these files show every rank of the job"
    ONE_NODE = "the job ran on one node, so that local ranks are global"
    WORLD_GROUP = "the log's rank is that of the world group"
    KERNEL_IN_WORLD_GROUP = "the kernel's ranks are those of the world group"


class Exit(Struct, frozen=True, gc=False):
    at: float  # Unix time, by its node's clock
    code: int | None = None  # negative for a signal


class RankEvidence(Struct, frozen=True, kw_only=True, gc=False):
    """One rank, as it is judged, shown and sent. Times are Unix time, by its node's clock."""

    rank: RankNumber
    node: str = ""
    signs: frozenset[Sign] = frozenset()
    # By group. None where the rank has no numbers at all, so that it may be behind in any.
    positions: Mapping[str, Position] | None = {}
    waits: tuple[Wait, ...] = ()  # the oldest of each group. A rank can be WAITING in something that is not seen.
    held: tuple[Collective, ...] = ()  # unfinished and synchronising, the oldest two of each group
    exit: Exit | None = None
    quiet_since: float | None = None  # its last progress or call, while it has signs
    gpu_uuid: str = ""
    # Of a rank that is seen live.
    state: RankState | None = None
    started: Seconds = 0
    rejoined: Seconds | None = None  # just before its process made its present default group, if it had had another
    never_joined: bool = False  # its process lives, and has yet to make a group
    first_progress: Seconds | None = None  # in that group
    last_progress: Seconds | None = None
    stood_still: Seconds = 0  # for so long, while it has signs or excuses
    timeout: Seconds | None = None  # of its default group
    in_debugger: bool = False
    awaits_input: bool = False
    waits_to_be_fed: bool = False  # in a broadcast, a scatter or a receive
    longest_wait: Seconds = 0  # at its line, of those that ended by themselves
    grace: Seconds = 0  # left until it has waited there for twice as long
    has_hardware_trouble: bool = False  # a lost GPU, a recent critical Xid, or a sleep in the kernel that does not end
    is_clear_of_driver: bool = False  # it is known not to be blocked in a call to the GPU's driver
    hides_starts: bool = False  # timing would not tell whether its GPU has started an operation
    line: str = ""  # of its stack, the one to look at first
    pid: int | None = None
    pod: str = ""
    allocation: Allocation | None = None
    communication_share: Annotated[float, Meta(ge=0, le=1)] | None = None  # lately; feeding counts too
    frames: tuple[Frame, ...] = ()  # the innermost first
    worker_frames: tuple[Frame, ...] = ()  # of the DataLoader worker that it waits for
    thread_frames: tuple[Frame, ...] = ()  # of the thread of its own that it waits for
    pace: RankPace | None = None
    # These stay on its node, for its metrics and incident records.
    communication_seconds: float | None = None
    feeding_seconds: float = 0
    activity_seconds: Mapping[str, float] = {}
    local_rank: int | None = None
    backend: str = ""
    torch: str = ""  # its version, by the probe
    groups: tuple[Group, ...] = ()
    notes: tuple[str, ...] = ()  # why its probe gives less than it might
    recorder_trouble: RecorderTrouble | None = None
    native_frames: tuple[Frame, ...] = ()

    @property
    def basis(self) -> Basis:
        return Basis.PASSIVE if self.positions is None else Basis.PROBE

    @property
    def still_since(self) -> float:
        return self.quiet_since or self.last_progress or self.attempt_began

    @property
    def attempt_began(self) -> float:
        return self.rejoined or self.started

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


class LoggedFailure(Struct, frozen=True, kw_only=True):
    """What `judge` made of one node's logs. Times are by that node's clock."""

    node: str
    cause: Cause
    at: Seconds | None = None  # of its last error line
    timed_out_at: Seconds | None = None  # of its last timeout
    timed_out_ranks: tuple[RankNumber, ...] = ()  # the first few hundred
    waited: Seconds = 0  # the longest of their timeouts
    suspects: tuple[RankNumber, ...] = ()
    is_symptom: bool | None = None  # only victims spoke; None where the node does not say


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
    # Of a live job.
    failures: tuple[LoggedFailure, ...] = ()  # of any age
    stepped_at: Mapping[str, Seconds] = {}  # by node: the last step in its logs
    is_blind: bool = False  # some node would not see a hang
    lacks_nodes: bool = False  # some node was asked, and gave no answer
    # Of a job whose logs and dumps are read.
    failure: Cause = Cause.NONE  # the first thing to go wrong
    dumps_wait: bool = False  # some recorder dump shows a rank waiting
    assumption: Assumption | None = None  # what the numbers of the accused and of those at fault rest on

    @property
    def has_signs(self) -> bool:
        return any(rank.signs for rank in self.ranks)

    @property
    def states(self) -> Counter[RankState]:
        return Counter(rank.state for rank in self.ranks if rank.state)

    @property
    def unseen(self) -> int:
        return max(self.world_size - len(self.ranks), 0)

    @property
    def waiting(self) -> int:
        return sum(Sign.WAITING in rank.signs for rank in self.ranks)

    @property
    def surely_moved_at(self) -> float | None:
        """Of one node. It holds an earlier attempt, or only parked processes, if the job began anew after this."""
        spans = [(rank.first_progress, rank.last_progress) for rank in self.ranks]
        moved = max((surely_moved_at(first, last) for first, last in spans if first and last), default=None)
        return moved if moved and moved >= max(rank.attempt_began for rank in self.ranks) else None

    def is_most(self, count: int) -> bool:
        """Whether that many ranks are too many to name."""
        return count > max(1, self.world_size / 2)

    def select(self, numbers: Iterable[int]) -> list[RankEvidence]:
        """Those of these ranks that are in sight, in order."""
        wanted = set(numbers)
        return sorted((rank for rank in self.ranks if rank.rank in wanted), key=lambda rank: rank.rank)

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
            failures=tuple(chain.from_iterable(part.failures for part in parts)),
            stepped_at={node: at for part in parts for node, at in part.stepped_at.items()},
            is_blind=any(part.is_blind for part in parts),
            lacks_nodes=any(part.lacks_nodes for part in parts),
            failure=next((part.failure for part in parts if part.failure is not Cause.NONE), Cause.NONE),
            dumps_wait=any(part.dumps_wait for part in parts),
            assumption=next((part.assumption for part in parts if part.assumption), None),
        )


def _mix_worlds(parts: Sequence[JobEvidence]) -> bool:
    """Whether two nodes hold one rank, or differ on the world's size."""
    # Evidence that names no node may repeat a rank, or guess the size.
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
    """Two sources' evidence of one rank, as one. Where they differ on a detail, the first is believed."""
    told = {(wait.group, wait.seq) for wait in first.waits if wait.op and wait.seq is not None}
    more = [wait for wait in second.waits if (wait.op or not first.waits) and (wait.group, wait.seq) not in told]
    sizes = {(wait.group, wait.seq, wait.op): wait.elements for wait in second.waits if wait.elements is not None}
    waits = [
        wait if wait.elements is not None else replace(wait, elements=sizes.get((wait.group, wait.seq, wait.op)))
        for wait in first.waits
    ]
    has_numbers = first.positions is not None or second.positions is not None
    return replace(
        first,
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
    """STARTED if any wait has started, UNSTARTED if all are known not to have, and otherwise no sign."""
    starts = {wait.started for wait in waits}
    if True in starts:
        return {Sign.STARTED}
    return {Sign.UNSTARTED} if starts == {False} else set()


def shortest_timeout(ranks: Iterable[RankEvidence]) -> float | None:
    return min((wait.timeout for rank in ranks for wait in rank.waits if wait.timeout), default=None)
