"""Counts the node's active RDMA ports, which tells whether NCCL had anything better than sockets to use."""

import threading
from pathlib import Path

from nccl_exporter.events.base import CollectorHealth, Emit
from nccl_exporter.events.gpus import RdmaPortsRead
from nccl_exporter.sources.base import Source, poll

POLL_SECONDS = 10.0


class InfinibandSource(Source):
    name = "infiniband"

    def __init__(self, sysfs: str = "/sys") -> None:
        self._devices = Path(sysfs, "class/infiniband")

    def run(self, emit: Emit, stop: threading.Event) -> None:
        poll(self.poll, emit, stop)

    def poll(self, emit: Emit) -> float:
        try:
            active = sum(_active_ports(device) for device in self._devices.iterdir())
        except OSError as error:
            absent = isinstance(error, FileNotFoundError) and error.filename == str(self._devices)
            detail = "this node has no RDMA devices" if absent else f"cannot read {error.filename}: {error.strerror}"
            emit(RdmaPortsRead(None))
            emit(CollectorHealth(self.name, up=False, detail=detail, expected=not absent))
        else:
            emit(RdmaPortsRead(active))
            emit(CollectorHealth(self.name, up=True))
        return POLL_SECONDS


def _active_ports(device: Path) -> int:
    # The file reads like "4: ACTIVE".
    return sum(state.read_bytes().split()[-1:] == [b"ACTIVE"] for state in device.glob("ports/*/state"))
