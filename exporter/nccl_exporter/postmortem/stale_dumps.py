"""Finds dumps that are not of this stall. They are overwritten in place, so a rank that wrote none keeps its last."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from nccl_exporter.events.recorder import GroupRecord, RecorderDump

_EARLIER_RUN_SECONDS = 3600.0
_ASSUMED_TIMEOUT = 1800.0
_ABORT_SECONDS = 120.0  # how long a job can outlive its first timeout
# A broadcast's root can finish a few collectives ahead of a member that has not come.
_LEAD = 2
# Status counters also count sends and receives. So many equal ones show that the group has none.
_AGREEING = 3

_Member = tuple[RecorderDump, GroupRecord]
_Check = Callable[[Sequence[RecorderDump]], Iterator[RecorderDump]]


def sort_out(dumps: Sequence[RecorderDump]) -> tuple[list[RecorderDump], dict[str, list[RecorderDump]]]:
    """Those that are kept, and the others by the reason."""
    checks: dict[str, _Check] = {
        "its calls were made too long before the others'": _too_old,
        "its groups have other members": _of_another_job,
        "its sequence numbers cannot be of the same moment": _out_of_step,
    }
    kept, set_aside = list(dumps), {}
    for reason, check in checks.items():
        if stale := {id(dump): dump for dump in check(kept)}:
            set_aside[reason] = list(stale.values())
            kept = [dump for dump in kept if id(dump) not in stale]
    return kept, set_aside


def _by_group(dumps: Sequence[RecorderDump]) -> list[list[_Member]]:
    groups = defaultdict(list)
    for dump in dumps:
        for group in dump.groups:
            if group.key is not None:
                groups[group.key].append((dump, group))
    return list(groups.values())


def _too_old(dumps: Sequence[RecorderDump]) -> Iterator[RecorderDump]:
    newest = max((dump.last_call_time or 0.0 for dump in dumps), default=0.0)
    timeouts = {
        id(dump): [wait.timeout for each in dump.groups for wait in each.waits if wait.timeout] for dump in dumps
    }
    for dump in dumps:
        # A job does not go on once one of its operations has timed out.
        lifetime = min(timeouts[id(dump)]) + _ABORT_SECONDS if timeouts[id(dump)] else _EARLIER_RUN_SECONDS
        if (dump.last_call_time or newest) < newest - lifetime:
            yield dump
    longest = max((max(own) for own in timeouts.values() if own), default=_ASSUMED_TIMEOUT)
    for members in _by_group(dumps):
        # An attempt that resumes from the same checkpoint repeats the numbers, but not their times.
        latest: dict[int, float] = defaultdict(float)
        for _, group in members:
            latest[group.all_joined] = max(latest[group.all_joined], group.joined_at or 0)
        yield from (
            dump for dump, each in members if each.joined_at and each.joined_at < latest[each.all_joined] - longest
        )


def _of_another_job(dumps: Sequence[RecorderDump]) -> Iterator[RecorderDump]:
    newest_first = sorted(dumps, key=lambda dump: -(dump.last_call_time or 0.0))
    for members in _by_group(newest_first):
        outlines = [(dump, (len(group.members), group.members[-1])) for dump, group in members if group.members]
        for usual, _ in Counter(outline for _, outline in outlines).most_common(1):
            yield from (dump for dump, outline in outlines if outline != usual)


def _out_of_step(dumps: Sequence[RecorderDump]) -> Iterator[RecorderDump]:
    for members in _by_group(dumps):
        numbered = [(dump, group) for dump, group in members if group.position.enqueued is not None]
        if any(group.mixed for _, group in numbered):
            numbered = [(dump, group) for dump, group in numbered if group.from_entries]
        usual = max(Counter(group.position.enqueued for _, group in numbered).values(), default=0)
        if any(group.from_entries for _, group in numbered) or usual >= max(_AGREEING, len(numbered) - 1):
            yield from _contradicted(numbered)


def _joined_by_all(group: GroupRecord) -> int:
    """Finished entries tell which operations needed every member. A dump may have left them out."""
    return group.all_joined if group.has_finished_entries else (group.position.completed or 0) - _LEAD


def _contradicted(members: list[_Member]) -> Iterator[RecorderDump]:
    """A rank has finished what others never called. The older side is stale; without times, the smaller."""
    members = sorted(members, key=lambda member: member[1].position.enqueued or 0)
    enqueued = [group.position.enqueued or 0 for _, group in members]
    newest_up_to = list(accumulate((dump.last_call_time or 0.0 for dump, _ in members), max))
    for leader, group in sorted(members, key=lambda member: -_joined_by_all(member[1])):
        behind = bisect_left(enqueued, _joined_by_all(group))
        if not behind:
            return
        own, theirs = leader.last_call_time, newest_up_to[behind - 1]
        if own < theirs - 1 if own and theirs else 2 * behind + (not own) > len(members):
            yield leader
        else:
            yield from (dump for dump, _ in members[:behind])
            return
