"""Follows the kernel log, for the Xid errors that NVML misses and for OOM kills."""

import os
import threading
import time

from nccl_exporter import limits
from nccl_exporter.events.base import CollectorHealth, Dropped, Emit
from nccl_exporter.events.gpus import KernelLogOpened
from nccl_exporter.parsers.kernel_records import KernelMessages, Record, parse_record
from nccl_exporter.sources.base import Source, poll

POLL_SECONDS = 1.0
RETRY_SECONDS = 10.0
# The kernel stamps records by a clock that NTP does not correct, and that drifts by minutes over months.
_LARGEST_DRIFT_SECONDS = 3600.0


class KernelSource(Source):
    name = "kernel"

    def __init__(self, path: str = "/dev/kmsg") -> None:
        self._path = path
        self._messages = KernelMessages()
        self._last_sequence = -1

    def run(self, emit: Emit, stop: threading.Event) -> None:
        poll(lambda emit: self._open_and_follow(emit, stop), emit, stop)

    def _open_and_follow(self, emit: Emit, stop: threading.Event) -> float:
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                self._follow(descriptor, emit, stop)
            finally:
                os.close(descriptor)
        except OSError as error:
            hint = " (it needs CAP_SYSLOG and access to the device)" if isinstance(error, PermissionError) else ""
            emit(CollectorHealth(self.name, up=False, detail=f"cannot read {self._path}: {error.strerror}{hint}"))
        return RETRY_SECONDS

    def _follow(self, descriptor: int, emit: Emit, stop: threading.Event) -> None:
        unread, caught_up, has_read = b"", False, False
        while not stop.is_set():
            chunk = self._read(descriptor, emit)
            if not has_read:
                has_read = True
                emit(KernelLogOpened())
            emit(CollectorHealth(self.name, up=True))
            if not chunk:
                caught_up = True
                stop.wait(POLL_SECONDS)
                continue
            *lines, unread = (unread + chunk).split(b"\n")
            if len(unread) > limits.LINE_BYTES:
                unread = b""
                emit(Dropped(self.name, "line_too_long", detail=f"{self._path} does not look like /dev/kmsg"))
            for record in filter(None, map(parse_record, lines)):
                # Opening the device again replays what was already counted.
                if record.sequence > self._last_sequence:
                    self._last_sequence = record.sequence
                    if event := self._messages.parse(record.message, _date(record, caught_up)):
                        emit(event)

    def _read(self, descriptor: int, emit: Emit) -> bytes:
        try:
            return os.read(descriptor, limits.LINE_BYTES)
        except BlockingIOError:
            return b""
        except BrokenPipeError:  # the next read gives the oldest record left
            emit(Dropped(self.name, "overrun", detail="the kernel overwrote records before they were read"))
            return b""


def _date(record: Record, caught_up: bool) -> float:
    """A record from before the daemon started keeps its own time, so that an old fault does not alert anew."""
    age = time.monotonic() - record.seconds_since_boot
    if age < 0 or (caught_up and age < _LARGEST_DRIFT_SECONDS):
        age = 0
    return time.time() - age
