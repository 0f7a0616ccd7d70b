"""What Flight Recorder entries say about one process group. The probe and `analyze` both read them through this.

The fields are those of torch/csrc/distributed/c10d/FlightRecorder.hpp. A dump file is untrusted and can refer to
one large value many times, so each field is checked, and only a bounded part of it is looked at.
"""

from __future__ import annotations

import math
import re
from itertools import groupby
from typing import Any, Iterable, NamedTuple, Sequence, TypeVar

_T = TypeVar("_T")
# NCCL titles a send `nccl:send 0->1` and a receive `nccl:recv 1<-0`, in ranks of the group.
_PEER = re.compile(r" \d+(?:->|<-)(\d{1,9})")
# The others may differ between members: a root passes more than the rest, and splits may be uneven.
_EQUAL_INPUTS = (
    "all_reduce",
    "all_reduce_barrier",
    "broadcast",
    "reduce",
    "_all_gather_base",
    "_allgather_base",
    "_reduce_scatter_base",
)
_ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
# A send captured in a CUDA graph never finishes. One that is really awaited is not passed by many later operations.
_PASSED_AT_MOST = 8
_MEMBERS_LISTED = 4
_OWN_RECORDERS = ("", "nccl", "gloo", "xccl")


def field(fields: object, key: str, kind: type[_T], default: _T) -> _T:
    if not isinstance(fields, dict):
        raise ValueError(f"the dump is damaged: {key} is not where it should be")
    value = fields.get(key)
    if value is None:
        return default
    if not isinstance(value, kind):
        raise ValueError(f"the dump is damaged: {key} has the wrong type")
    return value


def number(value: object) -> int:
    """JSON dumps write some numbers as strings."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,19}", value):
        return int(value)
    if not isinstance(value, int) or abs(value) > 2**64:
        raise ValueError("the dump is damaged: a number is missing or is not a number")
    return value


def group_title(description: str, members: Sequence[int]) -> str:
    """PyTorch's description of a group, and its members, which are given in order."""
    names = _name_members(members)
    return names if description in ("", "undefined") else f"{description}: {names}"


def peers_in(titles: Iterable[str]) -> set[int]:
    """Of the sends and receives among them, by their ranks in the group."""
    return {int(peer) for title in titles for peer in _PEER.findall(title)}


def _name_members(members: Sequence[int]) -> str:
    if len(members) > 1 and members[-1] - members[0] == len(members) - 1:
        return f"ranks {members[0]}-{members[-1]}"
    if len(members) <= _MEMBERS_LISTED:
        return f"{'rank' if len(members) == 1 else 'ranks'} {','.join(map(str, members))}"
    return f"{len(members)} ranks, {members[0]},{members[1]},{members[2]},...,{members[-1]}"


class Entry:
    __slots__ = ("done", "fields", "is_gloo", "is_transfer", "library", "op", "p2p_seq", "retired", "seq", "title")

    def __init__(self, fields: dict[str, Any]) -> None:
        self.title = field(fields, "profiling_name", str, "")[:100]
        self.fields = fields
        self.library, _, call = self.title.rpartition(":")
        self.op = call.partition(" ")[0]
        self.seq = number(fields.get("collective_seq_id", fields.get("seq_id")))
        # None in schema 1.x, where one counter serves both kinds.
        self.p2p_seq = number(fields["p2p_seq_id"]) if "p2p_seq_id" in fields else None
        self.is_transfer = fields.get("is_p2p") is True or self.op in ("send", "recv")
        self.is_gloo = self.library == "gloo"
        self.retired = fields.get("retired") is True
        # The old NCCL backend also retires an operation that timed out. Gloo has no states, nor has every hooked one.
        has_states = "state" in fields and not self.is_gloo and self.library in _OWN_RECORDERS
        self.done = fields["state"] == "completed" if has_states else self.retired

    @property
    def op_id(self) -> int:
        return number(self.fields.get("op_id", self.seq))

    @property
    def is_hooked(self) -> bool:
        """Whether FlightRecorderHook wrote it. The hook records transfers one by one, and counts `op_id` from 0."""
        if self.is_gloo:
            return bool(self.p2p_seq) or self.op_id < self.seq
        return self.library not in _OWN_RECORDERS

    @property
    def runs_in_order(self) -> bool:
        """Whether the group's collectives end in the order of their calls. Gloo, for one, runs several at once."""
        return self.library.startswith("nccl") or not (self.is_gloo or self.is_hooked)

    @property
    def group_name(self) -> str | None:
        group = self.fields.get("process_group")
        name = group[0] if isinstance(group, (list, tuple)) and group else group
        return name if isinstance(name, str) and name else None

    @property
    def order(self) -> int | None:
        """Its place among the rank's calls in all groups. On gloo, where groups run apart, that binds nothing."""
        place = self.fields.get("record_id") if self.runs_in_order else None
        return place if isinstance(place, int) and 0 <= place < 2**62 else None

    @property
    def has_started(self) -> bool:
        """On the GPU. Without timing, no entry ever says so."""
        return self.fields.get("state") == "started"

    def frames(self) -> list[tuple[str, str, int]] | None:
        """The file, function and line of each caller, innermost first. Empty for a call from a thread of C++."""
        if "frames" not in self.fields:
            return None
        return [
            (field(each, "filename", str, "")[-500:], field(each, "name", str, "")[:200], field(each, "line", int, 0))
            for each in field(self.fields, "frames", list, [])[:64]
        ]

    @property
    def timeout(self) -> float | None:
        return max(number(self.fields.get("timeout_ms") or 0), 0) / 1e3 or None

    def inputs(self) -> list[tuple[int, str]]:
        """The count and type of each tensor's elements."""
        sizes, types = (field(self.fields, key, list, [])[:64] for key in ("input_sizes", "input_dtypes"))
        names = [name[:20] if isinstance(name, str) else "values" for name in types] + ["values"] * len(sizes)
        return [(math.prod(map(number, size[:32])), name) for size, name in zip(sizes, names) if isinstance(size, list)]

    @property
    def size_bytes(self) -> int:
        return sum(count * _ELEMENT_BYTES.get(name, 1) for count, name in self.inputs())

    @property
    def shape(self) -> tuple[int, str] | None:
        """Only where every member must pass the same."""
        inputs = self.inputs() if self.op in _EQUAL_INPUTS else []
        return inputs[0] if len(inputs) == 1 else None

    @property
    def follows_hidden_transfers(self) -> bool:
        """In gloo's own recorder, `op_id` counts the sends and receives for which it has no entries."""
        return self.is_gloo and not self.is_hooked and self.op_id != self.seq


class Operation:
    """One call, or one batch of sends and receives, whose last entry speaks for all its parts."""

    __slots__ = ("done", "is_transfer", "last", "launching", "parts")

    def __init__(self, parts: list[Entry]) -> None:
        self.parts, self.last = parts, parts[-1]
        self.is_transfer = parts[0].is_transfer or self.last.is_transfer
        self.done = self.last.done
        self.launching = False  # the host is still inside the call

    @property
    def op(self) -> str:
        return (self.parts[0] if self.is_transfer else self.last).op

    @property
    def number(self) -> int:
        return self.last.p2p_seq if self.is_transfer and self.last.p2p_seq is not None else self.last.seq

    @property
    def is_closed(self) -> bool:
        """Whether a batch has been launched. The old NCCL backend then adds an entry; its parts never finish."""
        return "coalesced" in self.last.op.lower()

    @property
    def peers(self) -> list[int]:
        """By their ranks in the group. Of several, some may have done their part."""
        return sorted(peers_in(part.title for part in self.parts))


class Standing(NamedTuple):
    enqueued: int
    completed: int
    mixed: bool  # the group has sent or received too, which moves its status counters
    collectives: list[Operation]  # all that the entries show, oldest first
    unfinished: list[Operation]  # of those
    transfers: list[Operation]  # the unfinished sends, receives and batches of them, oldest first


def by_group(entries: Sequence[Any]) -> dict[int, list[Entry]]:
    """By pg_id, an index that means something in one process only."""
    groups: dict[int, list[Entry]] = {}
    for fields in entries:
        entry = Entry(fields)
        groups.setdefault(number(fields.get("pg_id", 0)), []).append(entry)
    return groups


def standing(entries: Sequence[Entry], last_enqueued: int | None = None) -> Standing:
    """`last_enqueued` is the group's status counter, which moves when a call hands its work to NCCL's watchdog."""
    last = entries[-1]
    same_call = _hooked_call if last.is_hooked else lambda entry: (entry.seq, entry.p2p_seq)
    operations = [Operation(list(parts)) for _, parts in groupby(entries, same_call)]
    first = operations[0]
    # A batch's last entry is not marked as a transfer, and the ring may have lost the parts that would tell.
    if len(first.parts) == 1 and first.last.op == "coalesced" and first.last.p2p_seq:
        first.is_transfer = True
    if last_enqueued is not None and not (last.is_gloo or last.is_hooked):
        _find_unlaunched(operations, last_enqueued)
    collectives = [operation for operation in operations if not operation.is_transfer]
    unfinished = _unfinished_collectives(collectives)
    return Standing(
        enqueued=last.seq,
        completed=max(unfinished[0].last.seq - 1, 0) if unfinished else last.seq,
        mixed=last.follows_hidden_transfers or bool(last.p2p_seq) or len(collectives) < len(operations),
        collectives=collectives,
        unfinished=unfinished,
        transfers=_unfinished_transfers(operations),
    )


def _hooked_call(entry: Entry) -> object:
    """Equal for neighbours that may be parts of one batch. The hook marks no batch, so only their callers can tell."""
    if entry.done or not entry.is_transfer or entry.is_gloo:
        return entry
    frames = entry.frames() or []
    for depth, (file, function, _) in enumerate(frames):
        if file.endswith("/distributed_c10d.py") and function == "batch_isend_irecv":
            return frames[depth + 1 :]
        if file.endswith("/distributed_c10d.py") and function in ("send", "recv"):
            return entry
    return None


def _unfinished_collectives(collectives: list[Operation]) -> list[Operation]:
    """The hook never retires a call that raised an error, so one that later ones have passed is not waited for."""
    unfinished, passed_by = [], 0
    for operation in reversed(collectives):
        entry = operation.last
        if operation.done:
            passed_by += 1
        elif not passed_by or (not entry.runs_in_order and (passed_by <= _PASSED_AT_MOST or not entry.is_hooked)):
            unfinished.append(operation)
    return unfinished[::-1]


def _find_unlaunched(operations: list[Operation], last_enqueued: int) -> None:
    """Look at the newest operations, which the watchdog has never been given."""
    newest = operations[-1]
    if newest.last.retired or newest.number == last_enqueued:
        return
    # Under blocking wait there is no watchdog, and the counter stays at -1.
    if last_enqueued < 0 and any(operation.done for operation in operations[:-1]):
        return
    if newest.done:
        # Its event has not been recorded yet, and such an event reads as complete.
        newest.done, newest.launching = False, True
    elif last_enqueued >= 0 or not newest.is_closed:
        while operations and operations[-1].is_transfer and not operations[-1].is_closed:
            if operations[-1].last.retired or operations[-1].number == last_enqueued:
                break
            operations.pop()  # captured in a CUDA graph


def _unfinished_transfers(operations: list[Operation]) -> list[Operation]:
    unfinished, passed_by = [], 0
    for operation in reversed(operations):
        if operation.done:
            passed_by += 1
        # A batch that was captured in a CUDA graph has parts, and nothing that closes it.
        elif operation.is_transfer and (
            operation.is_closed
            or ((len(operation.parts) == 1 or operation.last.is_hooked) and passed_by <= _PASSED_AT_MOST)
        ):
            unfinished.append(operation)
    return unfinished[::-1]
