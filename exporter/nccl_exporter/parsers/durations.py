"""Durations as people write them."""

import re

_SPELLINGS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_UNIT_SECONDS = {unit: seconds for seconds, units in _SPELLINGS.items() for unit in units.split()}
_PART = rf"(\d{{1,9}}(?:\.\d{{1,9}})?) ?((?:{'|'.join(_UNIT_SECONDS)})(?![a-z])|$) ?"
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d)", re.ASCII)


def parse_duration(text: str) -> float:
    """`90`, `1m30s`, `1.5 min` and Slurm's `1:30` and `00:01:30` are all 90 seconds."""
    plain = text.strip().strip("'\"").lower()
    seconds = 0.0
    if clock := _CLOCK.fullmatch(plain):
        hours, minutes, rest = map(int, clock.groups("0"))
        seconds = 3600.0 * hours + 60 * minutes + rest
    elif re.fullmatch(f"(?:{_PART}){{1,5}}", plain):
        seconds = sum(float(number) * _UNIT_SECONDS[unit or "s"] for number, unit in re.findall(_PART, plain))
    if seconds <= 0:
        raise ValueError(f"{text.strip()!r} is not a duration above zero, such as 10s or 5m")
    return seconds
