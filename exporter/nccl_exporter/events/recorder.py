"""What is kept of a Flight Recorder dump: a few numbers for each process group."""

from msgspec import Struct

from nccl_exporter.events.positions import Position, Wait


class GroupRecord(Struct, frozen=True, kw_only=True):
    name: str | None  # PyTorch's; None where the dump gives only the group's index in its own process
    key: str | None = None  # as `positions.group_key` gives it
    members: tuple[int, ...] = ()  # empty where unknown
    position: Position = Position()
    from_entries: bool = False  # Otherwise the numbers are status counters, which sends and receives also move.
    all_joined: int = 0  # Every member must have reached this collective, or this rank could not have finished it.
    joined_at: float | None = None  # when this rank called that one
    has_finished_entries: bool = False
    mixed: bool = False  # its entries show sends or receives
    held: tuple[int, ...] = ()  # the oldest two synchronising collectives that are unfinished
    waits: tuple[Wait, ...] = ()  # the oldest collective, and the oldest send or receive


class RecorderDump(Struct, frozen=True, kw_only=True):
    file: str
    rank: int | None  # from the file's name, as a dump does not hold it
    groups: tuple[GroupRecord, ...]
    last_call_time: float | None = None
    least_world_size: int = 0  # where `groups` do not tell it
    has_unrecorded_calls: bool = False  # Gloo leaves out sends and receives, so the rank may be waiting in one.
