"""Gives each event of a log its time. One from before the daemon began to read the file must not look new."""

from itertools import repeat

from msgspec.structs import replace

from nccl_exporter.events.base import Instant
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.logs import LogEvent, Progress

Dated = tuple[LogEvent, float | None]  # with its Unix time, where it has one


def date_events(read: LogRead, local_rank: int | None, now: Instant) -> list[Dated]:
    events = read.events
    if local_rank is not None:
        events = tuple(replace(e, local_rank=local_rank) if e.local_rank is None else e for e in events)
    until = read.replayed_until
    if until is None:
        return list(zip(events, repeat(now.wall)))
    # Backwards, since an undated line is dated by what follows it: with training after it, it has no time at all.
    dated: list[Dated] = []
    latest, is_last_step = None if read.is_written_since else until, True
    for event in reversed(events):
        at = latest if event.time is None else min(event.time, until)
        if isinstance(event, Progress):
            at, latest, is_last_step = until if event.time is None and is_last_step else at, None, False
        elif latest is not None:
            latest = at
        dated.append((event, at))
    return dated[::-1]
