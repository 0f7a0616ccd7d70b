"""What NVML and the kernel log say about this node's GPUs and what surrounds them."""

from collections.abc import Hashable
from typing import Literal

from msgspec import Struct

from nccl_exporter.events.base import Event
from nccl_exporter.events.xids import XidSeverity


class GpuReading(Struct, frozen=True, kw_only=True):
    """One GPU at one poll, in base units. None is a reading that the GPU or driver does not give."""

    index: int
    uuid: str  # empty for a GPU that was lost before it was ever read
    lost: bool = False
    utilization: float | None = None
    pids: tuple[int, ...] = ()
    process_memory_bytes: dict[int, int] = {}  # by pid, where the driver tells

    model: str = ""
    pci_bus_id: str = ""  # as the kernel log spells it: 0000:9b:00
    driver_version: str = ""

    memory_utilization: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    temperature_celsius: float | None = None
    memory_temperature_celsius: float | None = None
    clock_hertz: dict[str, float] = {}
    throttled: dict[str, bool] = {}

    ecc_errors: dict[str, int] = {}
    lifetime_ecc_errors: dict[str, int] = {}
    remapped_rows: dict[str, int] = {}
    row_remap_pending: bool | None = None
    row_remap_failed: bool | None = None
    recovery_action: str | None = None

    pcie_replays: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    nvlinks_up: int | None = None
    nvlink_errors: dict[str, int] = {}
    nvlink_transmitted_bytes: int | None = None
    nvlink_received_bytes: int | None = None


class GpuEvent(Event, frozen=True):
    """Anything that `state.gpus` takes in."""


class GpusRead(GpuEvent, frozen=True):
    """Every GPU. Empty when NVML is down, so that no old reading passes for a current one."""

    gpus: tuple[GpuReading, ...]

    def coalesce_key(self) -> Hashable:
        return "gpus"


class XidReported(GpuEvent, frozen=True, kw_only=True):
    """A driver error. Both reporters may send the same one."""

    reporter: Literal["nvml", "kernel"]
    xid: int
    severity: XidSeverity
    time: float
    pci_bus_id: str = ""
    uuid: str = ""


class OomKilled(GpuEvent, frozen=True):
    """The kernel killed a process for want of host memory. The cgroup is empty where the log has none."""

    pid: int
    cgroup: str
    time: float


class KernelLogOpened(GpuEvent, frozen=True):
    """From here on, no OOM kill means none happened."""
