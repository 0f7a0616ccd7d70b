"""Boils a decoded Flight Recorder dump down to where each of its process groups stands."""

import re
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.positions import SYNCHRONISING_OPS, WORLD, Position, Wait, group_key
from nccl_exporter.events.probe import Frame
from nccl_exporter.events.recorder import GroupRecord, RecorderDump
from nccl_exporter.parsers.frames import calling_line
from nccl_exporter.text import printable
from nccl_probe.probe_parts.entries import Entry, Operation, by_group, field, group_title, number, standing

_MAX_GROUPS = 32 * limits.GROUPS_PER_RANK  # Destroyed groups stay in a dump.


def summarise(document: object, file: str, rank: int | None) -> RecorderDump:
    top = {"entries": document} if isinstance(document, list) else document  # PyTorch 2.2 wrote the bare list.
    if not isinstance(top, dict) or not top.keys() & {"entries", "pg_status", "pg_config"}:
        raise ValueError("it is not a Flight Recorder dump")
    version = field(top, "version", str, "1.0")
    if not version.startswith(("1.", "2.")):
        raise ValueError(f"the dump's schema {printable(version, 20)} is not known")
    entries = field(top, "entries", list, [])
    if len(entries) > limits.DUMP_ENTRIES:
        raise ValueError(f"the dump has more than {limits.DUMP_ENTRIES} entries")
    status, config = field(top, "pg_status", dict, {}), field(top, "pg_config", dict, {})
    by_index = by_group(entries)
    if max(len(status), len(config), len(by_index)) > _MAX_GROUPS:
        raise ValueError(f"the dump has more than {_MAX_GROUPS} process groups")
    descriptions = {name: field(group, "desc", object, "") for name, group in config.items()}
    config = {name: field(group, "ranks", object, "") for name, group in config.items()}
    if sum(len(ranks) for ranks in config.values() if isinstance(ranks, str)) > 8 * limits.MIB:
        raise ValueError("the dump's process groups have too many members")
    # Gloo files every group under the empty name, where one overwrites the other: that list only shows who exists.
    gloo, name_ranks = "" in config, _members(config, "")
    config.pop("", None)
    groups: dict[str, GroupRecord] = {}
    names = _names_by_index(status, config, by_index)
    # The hook's counters are of every call, from 0, and cannot be compared with the numbers of collectives.
    is_hooked = any(own[-1].is_hooked for own in by_index.values())
    # In order of creation: after a second init_process_group, the newer group of a name replaces the older.
    for index in sorted(by_index.keys() | {number(key) for key in status}):
        name = names.get(index)
        group, counters = _unused(name, config), _counters(status.get(str(index)))
        is_timed = number(field(status.get(str(index), {}), "last_started_collective", object, -1)) >= 0
        own = by_index.get(index)
        if own:
            group = _from_entries(group, own, counters, is_timed, _title(descriptions.get(name), group))
        else:
            group = _from_hook_status(group, counters) if is_hooked else _from_status(group, counters)
        groups[f"#{index}" if name is None else name] = group
    for name in [name for name in config if name not in groups]:
        groups[name] = _unused(name, config)
    lasts = [group[-1] for group in by_index.values()]
    return RecorderDump(
        file=file,
        rank=rank,
        groups=tuple(groups.values()),
        last_call_time=max(map(_called_at, lasts), default=None),
        least_world_size=name_ranks[-1] + 1 if name_ranks else 0,
        has_unrecorded_calls=any(last.follows_hidden_transfers for last in lasts) if lasts else gloo,
    )


def _names_by_index(status: dict[str, Any], config: dict[str, Any], entries: dict[int, list[Entry]]) -> dict[int, str]:
    """An index means a different group in each process, except that the world comes first."""
    named = {0: WORLD} | {index: name for index, own in entries.items() if (name := own[-1].group_name)}
    # Both indexes and numeric names are given out in order of creation, and both tables list the groups in use.
    if len(status) == len(config) and all(re.fullmatch(r"[0-9]{1,9}", str(name)) for name in config):
        paired = dict(zip(sorted(map(number, status)), map(str, sorted(config, key=int)), strict=True))
        if all(paired.get(index, name) == name for index, name in named.items()):
            return paired | named
    return named


def _called_at(entry: Entry) -> float:
    return number(entry.fields.get("time_created_ns") or 0) / 1e9


def _unused(name: str | None, config: dict[str, Any]) -> GroupRecord:
    if name is None:
        return GroupRecord(name=None)
    members, shown = _members(config, name), printable(name)
    return GroupRecord(name=shown, key=group_key(shown, members[0] if members else None), members=members)


def _counters(status: object) -> Position:
    if status is None:
        return Position()
    return Position(
        *(number(field(status, f"last_{word}_collective", object, -1)) for word in ("enqueued", "completed"))
    )


def _title(description: object, group: GroupRecord) -> str:
    if not group.members:
        return ""
    return group_title(printable(description, 60) if isinstance(description, str) else "", group.members)


def _from_entries(
    group: GroupRecord, entries: list[Entry], counters: Position, is_timed: bool, title: str
) -> GroupRecord:
    found = standing(entries, counters.enqueued)
    comparable = entries[-1].p2p_seq is not None or not any(entry.is_transfer for entry in entries)
    waits = [_collective(oldest, group.key if comparable else None, title) for oldest in found.unfinished[:1]]
    waits += [_transfer(oldest, group) for oldest in found.transfers[:1]]
    has_started = any(each.last.has_started for each in (*found.unfinished, *found.transfers))
    synchronising = [each for each in found.collectives if comparable and op_label(each.op) in SYNCHRONISING_OPS]
    # Gloo retires a failure too.
    joined = [each for each in synchronising if each.done][: -1 if entries[-1].is_gloo else None]
    last_joined = max(joined, key=lambda each: each.number, default=None)
    # Gloo runs several collectives at once, so a peer's progress says nothing of an earlier one.
    held = (
        [] if found.mixed or entries[-1].is_gloo else [each for each in synchronising if each.number > found.completed]
    )
    return replace(
        group,
        position=Position(found.enqueued, found.completed) if comparable else Position(),
        from_entries=True,
        all_joined=last_joined.number if last_joined else 0,
        joined_at=_called_at(last_joined.last) if last_joined else None,
        has_finished_entries=any(each.done for each in found.collectives),
        mixed=found.mixed,
        held=tuple(each.number for each in held[:2]),
        waits=tuple(replace(wait, started=has_started) if is_timed else wait for wait in waits),
    )


def _collective(operation: Operation, key: str | None, title: str) -> Wait:
    elements, dtype = operation.last.shape or (None, None)
    return Wait(
        op=op_label(operation.op) if operation.op else "",
        group=key,
        group_title=title,
        seq=None if key is None else operation.number,
        elements=elements,
        dtype=dtype and printable(dtype),
        timeout=operation.last.timeout,
        order=operation.last.order,
        line=_line(operation),
    )


def _line(operation: Operation) -> str:
    frames = operation.last.frames()
    return calling_line(None if frames is None else [Frame(*frame) for frame in frames])


def _transfer(operation: Operation, group: GroupRecord) -> Wait:
    peers, members = operation.peers, group.members
    peers = [members[peer] for peer in peers if peer < len(members)] if members or group.name != WORLD else peers
    return Wait(
        op=op_label(operation.op),
        group=group.key,
        peers=tuple(sorted(peers)),
        timeout=operation.last.timeout,
        order=operation.last.order,
        line=_line(operation),
    )


def _from_status(group: GroupRecord, counters: Position) -> GroupRecord:
    if counters.enqueued is None or counters.enqueued < 0:
        return group
    enqueued, completed = counters.enqueued, max(counters.completed or 0, 0)
    # NCCL reports whichever of its two counters was used last, so `completed` can be the higher.
    wait = Wait(group=group.key, seq=completed + 1 if enqueued > completed else None)
    return replace(group, position=Position(enqueued, completed), waits=() if enqueued == completed else (wait,))


def _from_hook_status(group: GroupRecord, counters: Position) -> GroupRecord:
    """It has been used, and its entries have left the ring."""
    has_unfinished = (counters.enqueued or 0) > (counters.completed or 0)
    return replace(group, from_entries=True, mixed=True, waits=(Wait(group=group.key),) if has_unfinished else ())


def _members(config: dict[str, Any], name: str) -> tuple[int, ...]:
    ranks = config.get(name)
    return _parse_ranks(ranks) if isinstance(ranks, str) else ()


@lru_cache(maxsize=1024)  # so that the dumps of a large job share one copy of the world
def _parse_ranks(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", text)))
