"""One exporter without its sources: events go in, and the real code gives its metrics."""

from prometheus_client import generate_latest

from nccl_exporter import collectors
from nccl_exporter.events.base import CollectorHealth, Instant
from nccl_exporter.events.gpus import GpuReading, GpusRead, RdmaPortsRead
from nccl_exporter.live.assessor import Assessor
from nccl_exporter.live.threshold import StallPolicy
from nccl_exporter.outputs.metrics.exposition import SnapshotCollector
from nccl_exporter.state.node import NodeState

COLLECTORS = [name for name in collectors.COLLECTORS if name != "slurm"]
GIB = 2**30


class Node:
    def __init__(self, name, *, gpus=0, clock_error=0.0):
        self.name = name
        self.gpus = gpus
        self.clock_error = clock_error
        self.reachable = True
        self.restart_exporter()

    def restart_exporter(self):
        self.state = self.snapshot = None

    def instant(self, time):
        return Instant(mono=time, wall=time + self.clock_error)

    def gpu_uuid(self, index):
        return f"GPU-{self.name}-{index}"

    def observe(self, events, time):
        now = self.instant(time)
        if self.state is None:
            self.state = NodeState(self.name, now, collectors=COLLECTORS)
            self._assessor = Assessor(self.state, StallPolicy())
        own = [CollectorHealth(name, up=True) for name in COLLECTORS]
        if self.gpus:
            own += [GpusRead(tuple(self._reading(index, time) for index in range(self.gpus))), RdmaPortsRead(8)]
        for event in (*own, *events):
            self.state.apply(event, now)
        self.state.expire(now)
        self.snapshot, _, errors = self._assessor.assess(now)
        assert not errors, errors

    def collector(self, *, groups=True):
        return SnapshotCollector(lambda: self.snapshot, groups=groups)

    def scrape(self, *, groups=True):
        return generate_latest(self.collector(groups=groups)).decode()

    def _reading(self, index, time):
        """A healthy GPU that gives every reading."""
        elapsed = time % 1e6
        return GpuReading(
            index=index,
            uuid=self.gpu_uuid(index),
            utilization=1.0,
            model="NVIDIA H100 80GB HBM3",
            pci_bus_id=f"0000:{0x18 + 0x10 * index:02x}:00",
            driver_version="570.86.15",
            memory_utilization=0.4,
            memory_used_bytes=70 * GIB,
            memory_total_bytes=80 * GIB,
            power_watts=600.0,
            power_limit_watts=700.0,
            energy_joules=600 * elapsed,
            temperature_celsius=65.0,
            memory_temperature_celsius=70.0,
            clock_hertz={"sm": 1.98e9, "memory": 2.619e9},
            throttled=dict.fromkeys(("power_cap", "hw_slowdown", "sw_thermal", "hw_thermal", "power_brake"), False),
            ecc_errors={"correctable": 0, "uncorrectable": 0},
            lifetime_ecc_errors={"correctable": 0, "uncorrectable": 0},
            remapped_rows={"correctable": 0, "uncorrectable": 0},
            row_remap_pending=False,
            row_remap_failed=False,
            recovery_action="none",
            pcie_replays=0,
            pcie_width=16,
            pcie_max_width=16,
            nvlinks_up=18,
            nvlink_errors=dict.fromkeys(("replay", "recovery", "crc", "symbol"), 0),
            nvlink_transmitted_bytes=int(GIB * elapsed),
            nvlink_received_bytes=int(GIB * elapsed),
        )
