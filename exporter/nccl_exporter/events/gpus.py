"""What NVML and the kernel log say about this node's GPUs."""

from collections.abc import Hashable

from msgspec import Struct

from nccl_exporter.events.base import Event


class GpuReading(Struct, frozen=True, kw_only=True):
    """One GPU at one poll, in base units. None is a reading that the GPU or driver does not give."""

    index: int
    uuid: str
    lost: bool = False
    utilization: float | None = None
    pids: tuple[int, ...] = ()


class GpuEvent(Event, frozen=True):
    """Anything that `state.gpus` takes in."""


class GpusRead(GpuEvent, frozen=True):
    """Every GPU. Empty when NVML is down, so that no old reading passes for a current one."""

    gpus: tuple[GpuReading, ...]

    def coalesce_key(self) -> Hashable:
        return "gpus"
