"""Where file systems are mounted, learnt without touching them."""

import os
import re

from nccl_exporter.sources.logs.opening import is_within

_ESCAPE = re.compile(rb"\\([0-7]{3})")
# No other host writes to these, so inotify hears of every change, and no cache is stale.
_LOCAL_KINDS = (b"btrfs", b"ext2", b"ext3", b"ext4", b"f2fs", b"overlay", b"tmpfs", b"xfs", b"zfs")


def local_devices() -> frozenset[int]:
    rows = (line.split(b" ") for line in _table())
    numbers = (row[2].split(b":") for row in rows if row[row.index(b"-", 6) + 1] in _LOCAL_KINDS)
    return frozenset(os.makedev(int(major), int(minor)) for major, minor in numbers)


def mount_points() -> frozenset[str]:
    points = (line.split(b" ")[4] for line in _table())
    return frozenset(os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), point)) for point in points)


def mount_of(path: str, points: frozenset[str]) -> str:
    return max((point for point in points if is_within(path, point)), key=len, default="/")


def _table() -> list[bytes]:
    try:
        with open("/proc/self/mountinfo", "rb") as table:
            return table.readlines()
    except OSError:
        return []
