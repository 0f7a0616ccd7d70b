"""RDMA ports, and the failures of a node's hardware that can stall a job."""

from collections.abc import Hashable

from msgspec import Struct

from nccl_exporter.events.base import Event


class PortReading(Struct, frozen=True, kw_only=True):
    """One InfiniBand, RoCE or EFA port at one poll. None is a counter that its driver does not give."""

    device: str
    port: str
    is_active: bool
    transmitted_bytes: int | None = None
    received_bytes: int | None = None
    fatal_errors: dict[str, int] = {}  # by the counter's name

    @property
    def name(self) -> str:
        return f"{self.device} port {self.port}"

    @property
    def counts_traffic(self) -> bool:
        return self.transmitted_bytes is not None or self.received_bytes is not None


class PortsRead(Event, frozen=True):
    """Every port that could be read. None when sysfs could not be."""

    ports: tuple[PortReading, ...] | None
    unreadable: frozenset[str] = frozenset()  # devices

    def coalesce_key(self) -> Hashable:
        return "ports"


class Breakdown(Struct, frozen=True, kw_only=True):
    """A port in use went down or counted a fatal error, or a GPU had a critical Xid or called for a reset."""

    device: str  # "mlx5_3 port 1", "GPU 2"
    what: str  # "went down", "reported Xid 79"
    at: float  # Unix time, by its node's clock
    gpu_uuid: str = ""
