"""Reads the state, traffic and fatal error counters of the node's RDMA ports."""

import threading
from pathlib import Path

from nccl_exporter.events.base import CollectorHealth, Emit
from nccl_exporter.events.hardware import PortReading, PortsRead
from nccl_exporter.sources.base import Source, poll
from nccl_exporter.text import printable

POLL_SECONDS = 10.0
# Not local_ack_timeout_err, which a crash at the other end raises too. Nor rnr_nak_retry_err, which only means that
# the receiver was not ready.
_FATAL_COUNTERS = (
    "counters/link_downed",
    "counters/excessive_buffer_overrun_errors",
    "counters/local_link_integrity_errors",
)


class InfinibandSource(Source):
    name = "infiniband"

    def __init__(self, sysfs: str = "/sys") -> None:
        self._devices = Path(sysfs, "class/infiniband")

    def run(self, emit: Emit, stop: threading.Event) -> None:
        poll(self.poll, emit, stop)

    def poll(self, emit: Emit) -> float:
        try:
            devices = sorted(self._devices.iterdir())
        except OSError as error:
            absent = isinstance(error, FileNotFoundError)
            detail = "this node has no RDMA devices" if absent else _describe(error)
            emit(PortsRead(None))
            emit(CollectorHealth(self.name, up=False, detail=detail, expected=not absent))
            return POLL_SECONDS
        ports: list[PortReading] = []
        unreadable: dict[str, str] = {}
        for device in devices:
            try:
                ports += [_read_port(folder) for folder in sorted((device / "ports").iterdir())]
            except OSError as error:
                unreadable[printable(device.name)] = _describe(error)
        problems = [*unreadable.values(), *_without_counters(ports)]
        emit(PortsRead(tuple(ports) if ports or not unreadable else None, frozenset(unreadable)))
        emit(CollectorHealth(self.name, up=not problems, detail="; ".join(problems)))
        return POLL_SECONDS


def _describe(error: OSError) -> str:
    return f"cannot read {error.filename}: {error.strerror}"


def _without_counters(ports: list[PortReading]) -> list[str]:
    """Outside the host's network namespace, sysfs shows a port's state and none of its counters."""
    has_any = any(port.counts_traffic for port in ports)
    names = [port.name for port in ports if not port.counts_traffic and (port.is_active or not has_any)]
    return [f"no traffic counters for {', '.join(names)}, so a failure there is never named"] if names else []


def _read_port(folder: Path) -> PortReading:
    errors = {Path(counter).name: _count(folder / counter) for counter in _FATAL_COUNTERS}
    return PortReading(
        device=printable(folder.parent.parent.name),
        port=folder.name,
        is_active=(folder / "state").read_bytes().split()[-1:] == [b"ACTIVE"],  # It reads like "4: ACTIVE".
        transmitted_bytes=_bytes(folder, "port_xmit_data", "tx_bytes"),
        received_bytes=_bytes(folder, "port_rcv_data", "rx_bytes"),
        fatal_errors={name: count for name, count in errors.items() if count is not None},
    )


def _bytes(folder: Path, standard_name: str, efa_name: str) -> int | None:
    words = _count(folder / "counters" / standard_name)
    return _count(folder / "hw_counters" / efa_name) if words is None else 4 * words


def _count(path: Path) -> int | None:
    """A driver may lack a counter, fail to read it, or print `N/A (no PMA)`."""
    try:
        return int(path.read_bytes())
    except (OSError, ValueError):
        return None
