"""Boils a decoded Flight Recorder dump down to where each of its process groups stands.

The fields are those of torch/csrc/distributed/c10d/FlightRecorder.hpp. A pickle can refer to one large value many
times, so only a bounded part of any value is looked at.
"""

import math
import re
from collections import defaultdict
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from nccl_exporter import limits
from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.recorder import SYNCHRONISING_OPS, GroupRecord, PendingCall, RecorderDump
from nccl_exporter.text import printable

_T = TypeVar("_T")
_PEER = re.compile(r"(?:send|recv) \d+(?:->|<-)(\d{1,9})")
# The others may differ between members: a root passes more than the rest, and splits may be uneven.
_EQUAL_INPUTS = re.compile(r"\w+:(all_reduce|broadcast|reduce|_all_?gather_base|_reduce_scatter_base)")
_MAX_GROUPS = 32 * limits.GROUPS_PER_RANK  # Destroyed groups stay in a dump.


class _Entry(NamedTuple):
    seq: int
    p2p_seq: int | None  # None in schema 1.x, where one counter serves both kinds
    title: str
    p2p: bool
    done: bool
    fields: dict[str, Any]


def summarise(document: object, file: str, rank: int | None) -> RecorderDump:
    top = {"entries": document} if isinstance(document, list) else document  # PyTorch 2.2 wrote the bare list.
    if not isinstance(top, dict) or not top.keys() & {"entries", "pg_status", "pg_config"}:
        raise ValueError("it is not a Flight Recorder dump")
    version = _field(top, "version", str, "1.0")
    if not version.startswith(("1.", "2.")):
        raise ValueError(f"the dump's schema {printable(version, 20)} is not known")
    entries = _field(top, "entries", list, [])
    status, config = _field(top, "pg_status", dict, {}), _field(top, "pg_config", dict, {})
    by_index = _entries_by_group(entries)
    if max(len(status), len(config), len(by_index)) > _MAX_GROUPS:
        raise ValueError(f"the dump has more than {_MAX_GROUPS} process groups")
    config = {name: _field(group, "ranks", object, "") for name, group in config.items()}
    if sum(len(ranks) for ranks in config.values() if isinstance(ranks, str)) > 8 * limits.MIB:
        raise ValueError("the dump's process groups have too many members")
    # Gloo files every group under the empty name, where one overwrites the other: that list only shows who exists.
    gloo, some_ranks = "" in config, _members(config, "")
    config.pop("", None)
    groups: dict[str, GroupRecord] = {}
    # In order of creation: after a second init_process_group, the newer group of a name replaces the older.
    for index in sorted(by_index.keys() | {_number(key) for key in status}):
        if index in by_index:
            group = _from_entries(index, by_index[index], config)
        else:
            group = _from_status(index, status.get(str(index)), config)
        groups[f"#{index}" if group.name is None else group.name] = group
    for name in config:
        if name not in groups:
            groups[name] = GroupRecord(name=printable(name), members=_members(config, name))
    lasts = [group[-1] for group in by_index.values()]
    return RecorderDump(
        file=file,
        rank=rank,
        groups=tuple(groups.values()),
        last_call_time=max((_number(last.fields.get("time_created_ns") or 0) / 1e9 for last in lasts), default=None),
        least_world_size=some_ranks[-1] + 1 if some_ranks else 0,
        has_unrecorded_calls=any(map(_follows_transfers, lasts)) if lasts else gloo,
    )


def _entries_by_group(entries: list[Any]) -> dict[int, list[_Entry]]:
    if len(entries) > limits.DUMP_ENTRIES:
        raise ValueError(f"the dump has more than {limits.DUMP_ENTRIES} entries")
    by_index = defaultdict(list)
    for fields in entries:
        title = _field(fields, "profiling_name", str, "")[:100]
        entry = _Entry(
            seq=_number(fields.get("collective_seq_id", fields.get("seq_id"))),
            p2p_seq=_number(fields["p2p_seq_id"]) if "p2p_seq_id" in fields else None,
            title=title,
            p2p=fields.get("is_p2p") is True or op_label(title) in ("send", "recv"),
            done=fields.get("retired") is True or fields.get("state") == "completed",
            fields=fields,
        )
        by_index[_number(fields.get("pg_id", 0))].append(entry)
    return by_index


def _from_entries(index: int, entries: list[_Entry], config: dict[str, Any]) -> GroupRecord:
    name = _name(index, entries[-1].fields)
    members = _members(config, name)
    # The parts of a coalesced batch share their numbers and never retire. The last entry speaks for the batch.
    batches = [list(batch) for _, batch in groupby(entries, lambda entry: (entry.seq, entry.p2p_seq))]
    transfers = [batch for batch in batches if batch[0].p2p or batch[-1].p2p]
    calls = [batch[-1] for batch in batches if not (batch[0].p2p or batch[-1].p2p)]
    comparable = not transfers or entries[-1].p2p_seq is not None
    gloo = _is_gloo(entries[-1])
    # NCCL finishes a group's collectives in order. Gloo runs several at once.
    finished = 0 if gloo else max((call.seq for call in calls if call.done), default=0)
    oldest = next((call for call in calls if not call.done and call.seq > finished), None)
    pending = []
    if oldest:
        op = op_label(oldest.title) if oldest.title else ""
        pending.append(PendingCall(op=op, seq=oldest.seq if comparable else None, shape=_shape(oldest)))
    if batch := next((batch for batch in transfers if not batch[-1].done), None):
        pending.append(PendingCall(op=op_label(batch[0].title), peers=_peers(batch, name, members)))
    enqueued = entries[-1].seq
    joined = [call.seq for call in calls if call.done and op_label(call.title) in SYNCHRONISING_OPS]
    return GroupRecord(
        name=name,
        members=members,
        enqueued=enqueued if comparable else None,
        completed=(oldest.seq - 1 if oldest else enqueued) if comparable else None,
        from_entries=True,
        all_joined=max(joined[: -1 if gloo else None], default=0) if comparable else 0,  # Gloo retires a failure too.
        pending=tuple(pending),
    )


def _from_status(index: int, counters: object, config: dict[str, Any]) -> GroupRecord:
    name = _name(index, {})
    enqueued = _number(_field(counters, "last_enqueued_collective", object, -1))
    completed = _number(_field(counters, "last_completed_collective", object, -1))
    if enqueued < 0:
        return GroupRecord(name=name, members=_members(config, name))
    completed = max(completed, 0)
    # NCCL reports whichever of its two counters was used last, so `completed` can be the higher.
    pending = PendingCall(op="", seq=completed + 1 if enqueued > completed else None)
    return GroupRecord(
        name=name,
        members=_members(config, name),
        enqueued=enqueued,
        completed=completed,
        pending=() if enqueued == completed else (pending,),
    )


def _name(index: int, fields: dict[str, Any]) -> str | None:
    """An index means a different group in each process, except that the world comes first."""
    group = fields.get("process_group")
    name = group[0] if isinstance(group, list) and group else group
    return printable(name) if isinstance(name, str) and name else "0" if index == 0 else None


def _members(config: dict[str, Any], name: str | None) -> tuple[int, ...]:
    ranks = config.get(name or "")
    return _parse_ranks(ranks) if isinstance(ranks, str) else ()


@lru_cache(maxsize=1024)  # so that the dumps of a large job share one copy of the world
def _parse_ranks(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", text)))


def _peers(batch: list[_Entry], name: str | None, members: tuple[int, ...]) -> tuple[int, ...]:
    """A title such as `nccl:recv 1<-0` counts ranks within the group."""
    local = {int(match[1]) for entry in batch if (match := _PEER.search(entry.title))}
    if members:
        return tuple(sorted(members[peer] for peer in local if peer < len(members)))
    return tuple(sorted(local)) if name == "0" else ()


def _shape(entry: _Entry) -> str | None:
    sizes = _field(entry.fields, "input_sizes", list, [])
    if not _EQUAL_INPUTS.fullmatch(entry.title) or len(sizes) != 1 or not isinstance(sizes[0], list):
        return None
    dtypes = _field(entry.fields, "input_dtypes", list, [])
    dtype = printable(dtypes[0], 20) if dtypes and isinstance(dtypes[0], str) else "values"
    return f"{math.prod(map(_number, sizes[0][:32]))} {dtype}"


def _is_gloo(entry: _Entry) -> bool:
    return entry.title.startswith("gloo:")


def _follows_transfers(entry: _Entry) -> bool:
    """Gloo's `op_id` counts the sends and receives for which it has no entries."""
    return _is_gloo(entry) and entry.fields.get("op_id", entry.seq) != entry.seq


def _field(fields: object, key: str, kind: type[_T], default: _T) -> _T:
    if not isinstance(fields, dict):
        raise ValueError(f"the dump is damaged: {key} is not where it should be")
    value = fields.get(key)
    if value is None:
        return default
    if not isinstance(value, kind):
        raise ValueError(f"the dump is damaged: {key} has the wrong type")
    return value


def _number(value: object) -> int:
    """JSON dumps write some numbers as strings."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,19}", value):
        return int(value)
    if not isinstance(value, int) or abs(value) > 2**64:
        raise ValueError("the dump is damaged: a number is missing or is not a number")
    return value
