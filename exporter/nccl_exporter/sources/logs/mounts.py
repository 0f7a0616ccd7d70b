"""Where file systems are mounted, learnt without touching them."""

import os
import re

from nccl_exporter.sources.logs.opening import is_within

_ESCAPE = re.compile(rb"\\([0-7]{3})")


def mount_points() -> frozenset[str]:
    try:
        with open("/proc/self/mountinfo", "rb") as table:
            points = [line.split(b" ")[4] for line in table]
    except OSError:
        return frozenset()
    return frozenset(os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), point)) for point in points)


def mount_of(path: str, points: frozenset[str]) -> str:
    return max((point for point in points if is_within(path, point)), key=len, default="/")
