"""Durations as Prometheus writes them."""

import re

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d{1,9})?)(ms|[smhd]|$)"


def parse_duration(text: str) -> float:
    """`90`, `90s` and `1m30s` are all 90 seconds."""
    text = text.strip()
    if re.fullmatch(f"(?:{_PART}){{1,5}}", text):
        seconds = sum(float(number) * _UNIT_SECONDS[unit or "s"] for number, unit in re.findall(_PART, text))
        if seconds > 0:
            return seconds
    raise ValueError(f"{text!r} is not a duration above zero, such as 10s or 5m")
