"""Opens logs without being led astray by whoever writes them.

A path is first pinned with O_PATH, which opens no FIFO or device. The checks look at that pin, and the pin is
what gets opened, so swapping a link or a folder in between gains nothing.
"""

import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from nccl_exporter.events.files import FileId, ProcessLog
from nccl_exporter.parsers.log_paths import is_runtime_log


class Refused(Exception):
    """The file is there but is not to be read. The argument is the reason's label."""


class Opened(NamedTuple):
    fd: int
    status: os.stat_result


def file_id(status: os.stat_result) -> FileId:
    return status.st_dev, status.st_ino


def is_within(path: str, root: str) -> bool:
    return f"{path}/".startswith(f"{root.rstrip('/')}/")


def real_path(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def open_found(path: str, real_root: str | None, expected: FileId | None) -> Opened:
    """Open a file that was found under `real_root`, or that the operator named if that is None."""

    def check(pin: int, status: os.stat_result) -> None:
        if file_id(status) != expected:
            raise FileNotFoundError(path)  # It has just been replaced.
        if real_root is None or is_within(target := real_path(pin), real_root):
            return
        if not (is_runtime_log(target) and _is_system_link(path, real_root)):
            raise Refused("unsafe_link")

    return _open(path, check)


def open_process_log(log: ProcessLog) -> Opened:
    def check(_: int, status: os.stat_result) -> None:
        if file_id(status) != log.file_id:
            raise FileNotFoundError(log.open_path)  # The descriptor or the pid has been reused.

    return _open(log.open_path, check)


def _open(path: str, check: Callable[[int, os.stat_result], None]) -> Opened:
    pin = os.open(path, os.O_PATH)
    try:
        status = os.fstat(pin)
        check(pin, status)
        if not stat.S_ISREG(status.st_mode):
            raise Refused("not_a_file")
        return Opened(os.open(f"/proc/self/fd/{pin}", os.O_RDONLY | os.O_NONBLOCK), status)
    finally:
        os.close(pin)


def _is_system_link(path: str, real_root: str) -> bool:
    """Whether only root, or the daemon's own user, can have put this link where it is."""
    owners = (0, os.geteuid())
    folder = os.path.dirname(path)
    link = os.lstat(path)
    if not stat.S_ISLNK(link.st_mode) or link.st_uid not in owners:
        return False
    if not is_within(folder := os.path.realpath(folder), real_root) or not path.endswith(".log"):
        return False
    while True:
        status = os.lstat(folder)
        if status.st_uid not in owners or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return False
        if folder == real_root:
            return True
        folder = os.path.dirname(folder)
