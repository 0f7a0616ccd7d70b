"""What is kept of a Flight Recorder dump: a few numbers for each process group."""

from msgspec import Struct


class PendingCall(Struct, frozen=True, kw_only=True):
    """An operation that the rank started and has not finished."""

    op: str  # as `collectives.op_label` spells it; empty where the dump has only counters
    seq: int | None = None  # None for a send or receive, and where the number does not compare across ranks
    peers: tuple[int, ...] = ()  # global ranks, for a send, a receive or a batch of them
    shape: str | None = None  # only where every member must pass the same


class GroupRecord(Struct, frozen=True, kw_only=True):
    name: str | None  # None where the dump gives only the group's index in its own process
    members: tuple[int, ...] = ()  # empty where unknown
    enqueued: int | None = None
    completed: int | None = None
    from_entries: bool = False  # Otherwise the numbers are status counters, which sends and receives also move.
    all_joined: int = 0  # Every member must have reached this collective, or this rank could not have finished it.
    pending: tuple[PendingCall, ...] = ()  # the oldest collective, and the oldest send or receive


class RecorderDump(Struct, frozen=True, kw_only=True):
    file: str
    rank: int | None  # from the file's name, as a dump does not hold it
    groups: tuple[GroupRecord, ...]
    last_call_time: float | None = None
    least_world_size: int = 0  # where `groups` do not tell it
    has_unrecorded_calls: bool = False  # Gloo leaves out sends and receives, so the rank may be waiting in one.


# Operations that no member can finish before every member has joined.
SYNCHRONISING_OPS = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})
