"""Keeps one NVML reader running, and says why when it cannot."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from nccl_exporter.events.base import CollectorHealth, Dropped, Emit
from nccl_exporter.events.gpus import GpuReading, GpusRead, XidReported
from nccl_exporter.events.xids import xid_severity
from nccl_exporter.sources.base import LONGEST_PAUSE, Heartbeat, Source
from nccl_exporter.sources.nvml.reader import Reader
from nccl_exporter.sources.pids import Pids
from nccl_exporter.sources.procfs import Procfs

# A poll that is this late means a hung call.
HUNG_SECONDS = 15.0
# The reader is left alone for longer: without persistence mode, opening eight GPUs can take a minute.
REPLACE_SECONDS = 120.0
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 30.0
NO_GPU_RETRY_SECONDS = 300.0
_TICK_SECONDS = 1.0

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def has_nvidia_gpu(sysfs: str = "/sys") -> bool:
    """Whether the PCI bus shows one. That needs no driver, and works in a container that was given no GPU."""
    for device in Path(sysfs, "bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def read_once(library: str | None = None, timeout: float = 30.0) -> tuple[GpuReading, ...]:
    """Read every GPU. Raises OSError with the reason if that fails or takes longer than `timeout`."""
    deadline = time.monotonic() + timeout
    failures: list[str] = []
    with contextlib.closing(Reader(library, interval=timeout)) as reader:
        while (left := deadline - time.monotonic()) > 0:
            for kind, body in reader.receive(left):
                if kind == "down":
                    raise OSError(body)
                if kind == "failed":
                    failures = body
                if kind == "gpus":
                    return _readings(body, failures)
    raise OSError(f"NVML did not answer within {timeout:g} s")


def _readings(body: Any, failures: list[str]) -> tuple[GpuReading, ...]:
    if not body:
        raise OSError(f"NVML shows no GPU ({failures[0]})" if failures else "NVML shows no GPU")
    return msgspec.convert(body, tuple[GpuReading, ...])


class NvmlSource(Source):
    name = "nvml"
    has_cleanup = True  # Its child must let go of the driver gently.

    def __init__(
        self,
        *,
        interval: float = 10.0,
        library: str | None = None,
        release_file: str | None = None,
        sysfs: str = "/sys",
        procfs: str = "/proc",
    ) -> None:
        self._interval = interval
        self._library = library
        self._release_file = release_file
        self._sysfs = sysfs
        self._pids = Pids(Procfs(procfs))
        self._reader: Reader | None = None
        self._has_worked = False
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._health: CollectorHealth | None = None

    def run(self, emit: Emit, stop: threading.Event) -> None:
        emit = Heartbeat(emit)
        while not stop.is_set():
            if self._reader and self._reader.alive:
                # Another reader would only stick in the same place.
                self._report_down(emit, "the last NVML reader is stuck in the driver, and still holds the GPUs")
                stop.wait(_TICK_SECONDS)
            elif self._released():
                self._report_down(emit, f"the GPUs are released while {self._release_file} exists", expected=False)
                self._retry_seconds = FIRST_RETRY_SECONDS
                stop.wait(_TICK_SECONDS)
            else:
                try:
                    self._reader = Reader(self._library, self._interval)
                    with contextlib.closing(self._reader):
                        self._relay(self._reader, emit, stop)
                except OSError as error:
                    self._wait_to_retry(str(error), emit, stop)

    def _relay(self, reader: Reader, emit: Emit, stop: threading.Event) -> None:
        due = time.monotonic()
        failures: list[str] = []
        while not stop.is_set() and not self._released():
            for kind, body in reader.receive(_TICK_SECONDS):
                if kind == "down":
                    raise OSError(body)
                if kind == "failed":
                    failures = body
                    emit(Dropped(self.name, "call_failed", len(failures), failures[0]))
                elif kind == "xid":
                    emit(XidReported(reporter="nvml", severity=xid_severity(body["xid"]), **body))
                else:
                    emit(GpusRead(self._with_watched_pids(_readings(body, failures))))
                    self._report(emit, CollectorHealth(self.name, up=True))
                    self._has_worked, self._retry_seconds = True, FIRST_RETRY_SECONDS
                    due = time.monotonic() + self._interval
            late = time.monotonic() - due
            if late > REPLACE_SECONDS:
                raise OSError("an NVML call is hung")
            if late > HUNG_SECONDS:
                self._report_down(emit, "an NVML call is hung")
            elif late < 0 and self._health:
                emit(self._health)

    def _with_watched_pids(self, gpus: tuple[GpuReading, ...]) -> tuple[GpuReading, ...]:
        watched = self._pids.from_driver({pid for gpu in gpus for pid in gpu.pids})
        return tuple(replace(gpu, pids=tuple(watched[pid] for pid in gpu.pids if pid in watched)) for gpu in gpus)

    def _wait_to_retry(self, reason: str, emit: Emit, stop: threading.Event) -> None:
        expected = self._has_worked or has_nvidia_gpu(self._sysfs)
        retry_at = time.monotonic() + (self._retry_seconds if expected else NO_GPU_RETRY_SECONDS)
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
        while (left := retry_at - time.monotonic()) > 0 and not stop.is_set() and not self._released():
            self._report_down(emit, reason, expected)
            stop.wait(min(left, _TICK_SECONDS if expected else LONGEST_PAUSE))

    def _released(self) -> bool:
        return self._release_file is not None and os.path.exists(self._release_file)

    def _report_down(self, emit: Emit, detail: str, expected: bool = True) -> None:
        if self._health is None or self._health.up:
            emit(GpusRead(()))
        self._report(emit, CollectorHealth(self.name, up=False, detail=detail, expected=expected))

    def _report(self, emit: Emit, health: CollectorHealth) -> None:
        self._health = health
        emit(health)
