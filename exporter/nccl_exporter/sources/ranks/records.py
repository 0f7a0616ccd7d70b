"""Reads one probe's record from an open file, and counts what is wrong with it."""

import os
import time

from nccl_exporter import limits
from nccl_exporter.events.base import Dropped, Emit
from nccl_exporter.events.probe import ProbeRecord
from nccl_exporter.parsers.probe_record import BadRecord, parse_record

_USUAL_BYTES = 16 * limits.KIB
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class RecordReader:
    def __init__(self, descriptor: int, name: str, owner: tuple[int, int] | None = None) -> None:
        """`owner` is the pid and start time that the record must carry, where they are known."""
        self.descriptor = descriptor
        self._name = name
        self._owner = owner
        self._data = b""
        self.record: ProbeRecord | None = None

    def read(self, emit: Emit) -> ProbeRecord | None:
        """None when there is no record to believe. A bad one is counted once, however long it stays."""
        data = self._bytes()
        if data != self._data:
            try:
                self.record = self._check(data) if data else None
            except BadRecord as error:
                if error.reason == "torn" and self._bytes() != data:
                    return self.record  # Caught in mid-write.
                self.record = None
                emit(Dropped("probe", error.reason, detail=f"{self._name}: {error}"))
            self._data = data
        return self.record

    def _bytes(self) -> bytes:
        data = os.pread(self.descriptor, _USUAL_BYTES, 0)
        return data if len(data) < _USUAL_BYTES else os.pread(self.descriptor, limits.PROBE_RECORD_BYTES, 0)

    def _check(self, data: bytes) -> ProbeRecord:
        record = parse_record(data)
        if self._owner not in (None, (record.pid, record.start_ticks)):
            raise BadRecord("stale", "record is of another process")
        now = time.monotonic()
        suspended = time.clock_gettime(time.CLOCK_BOOTTIME) - now
        if not record.start_ticks / _TICKS_PER_SECOND - suspended - 1 <= record.written <= now + 1:
            raise BadRecord("stale", "record is dated outside the life of its process")
        return record

    def close(self) -> None:
        os.close(self.descriptor)
