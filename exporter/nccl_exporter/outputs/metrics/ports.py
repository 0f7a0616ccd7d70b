"""Metrics about this node's RDMA ports."""

from collections.abc import Iterator, Sequence

from nccl_exporter.events.hardware import PortReading
from nccl_exporter.outputs.metrics.base import Metric, Sample

PORT = ("device", "port")

ACTIVE_PORTS = Metric("nccl_node_infiniband_active_ports", (), "InfiniBand, RoCE and EFA ports that are active.")
UP = Metric("nccl_port_up", PORT, "1 while the RDMA port is active.")
TRANSMITTED = Metric("nccl_port_transmitted_bytes_total", PORT, "Bytes that the port has sent.")
RECEIVED = Metric("nccl_port_received_bytes_total", PORT, "Bytes that the port has received.")
FATAL_ERRORS = Metric(
    "nccl_port_fatal_errors_total",
    (*PORT, "kind"),
    "Errors that break a transfer. The kind is the kernel's name for the counter, such as link_downed.",
)


def samples(ports: Sequence[PortReading] | None) -> Iterator[Sample]:
    if ports is None:
        return
    yield ACTIVE_PORTS, (), sum(port.is_active for port in ports)
    for port in ports:
        labels = (port.device, port.port)
        yield UP, labels, port.is_active
        yield TRANSMITTED, labels, port.transmitted_bytes
        yield RECEIVED, labels, port.received_bytes
        for kind, count in port.fatal_errors.items():
            yield FATAL_ERRORS, (*labels, kind), count
