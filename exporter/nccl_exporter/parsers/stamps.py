"""Reads the timestamps that runtimes, loggers and PyTorch put before a message."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache

from nccl_exporter.events.logs import Clock

Stamp = tuple[float, Clock]

_DAY = 86_400
# Starts with a literal, which `re` finds far faster than a digit. The date and hour are read backwards from it.
_MINUTES = re.compile(rb":([0-5]\d):([0-5]\d(?:[.,]\d{1,9})?)(Z|[+-]\d\d:?\d\d)?")
_DATES = (
    re.compile(rb"(?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _](?P<hour>\d\d)$"),
    re.compile(rb"(?P<month>\d\d)/(?P<day>\d\d)/(?P<year>20\d\d) (?P<hour>\d\d)$"),
    # glog and PyTorch's C++ logger, which does not pad the month
    re.compile(rb"[IWEF](?P<month>\d\d?)(?P<day>\d\d) (?P<hour>\d\d)$"),
    re.compile(rb"(?<![\d/-])(?P<month>\d\d)[-/](?P<day>\d\d) (?P<hour>\d\d)$"),
)
_DATE_BYTES = 13


def first_stamp(text: bytes, start: int, end: int, now: Callable[[], float]) -> Stamp | None:
    while found := _MINUTES.search(text, start, end):
        at = found.start()
        before = text[at - _DATE_BYTES if at > _DATE_BYTES else 0 : at].rpartition(b"[")[2]
        hour = _hour(before, found[3], int(now()) // _DAY)
        if hour is not None:
            return hour[0] + int(found[1]) * 60 + float(found[2].replace(b",", b".")), hour[1]
        start = found.end()
    return None


def last_stamp(text: bytes, start: int, end: int, now: Callable[[], float]) -> Stamp | None:
    for found in reversed(list(_MINUTES.finditer(text, start, end))):
        if stamp := first_stamp(text, found.start(), found.end(), now):
            return stamp
    return None


@lru_cache(maxsize=256)
def _hour(text: bytes, zone: bytes | None, today: int) -> Stamp | None:
    found = next(filter(None, (date.search(text) for date in _DATES)), None)
    if found is None:
        return None
    fields = {name: int(value) for name, value in found.groupdict().items()}
    if "year" in fields:
        years, clock = [fields["year"]], Clock.ZONED if zone else Clock.LOCAL
    else:
        this_year = datetime.fromtimestamp(today * _DAY).year
        years, clock = [this_year + 1, this_year, this_year - 1], Clock.YEARLESS
    for year in years:
        written = f"{year}-{fields['month']:02}-{fields['day']:02}T{fields['hour']:02}:00{(zone or b'').decode()}"
        try:
            time = datetime.fromisoformat(written).timestamp()
        except ValueError:
            continue
        # The writer's zone may be a day ahead of ours.
        if clock is not Clock.YEARLESS or time < (today + 2) * _DAY:
            return time, clock
    return None
