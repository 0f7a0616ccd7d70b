"""One exporter without its sources: events go in, and the real code gives its metrics."""

from collections import Counter

from nccl_exporter import collectors
from nccl_exporter.events.base import CollectorHealth, Instant
from nccl_exporter.events.gpus import GpuReading, GpusRead, XidReported
from nccl_exporter.events.hardware import PortReading, PortsRead
from nccl_exporter.events.xids import xid_severity
from nccl_exporter.live.assessor import Assessor
from nccl_exporter.live.threshold import StallPolicy
from nccl_exporter.outputs.evidence import Evidence
from nccl_exporter.outputs.metrics.exposition import series
from nccl_exporter.outputs.metrics.scrape import Scrape
from nccl_exporter.outputs.public import without_code
from nccl_exporter.state.node import NodeState

COLLECTORS = [name for name in collectors.COLLECTORS if name != "slurm"]
GIB = 2**30
POLL_SECONDS = 10
USED_PORT, UNUSED_PORT = "mlx5_0", "mlx5_1"


def scrape_of(snapshot, *, groups=True):
    scrape = Scrape(series(snapshot, groups=groups), is_openmetrics=False, is_gzipped=False)
    return b"".join(scrape.body(snapshot.at.wall)).decode()


class Node:
    def __init__(self, name, *, gpus=8, all_readings=False, clock_error=0.0):
        self.name = name
        self.gpus, self._all_readings = gpus, all_readings
        self.clock_error = clock_error
        self.reachable = True
        self.idle_gpus = set()
        self.port_errors = Counter()  # times that each has gone down
        self.xids = []
        self.restart_exporter()

    def restart_exporter(self):
        self.state = self.snapshot = None
        self._next_poll = self._xids_read = 0  # The kernel log is read again from its start.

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
        own, self._xids_read = own + self.xids[self._xids_read :], len(self.xids)
        if time >= self._next_poll:
            self._next_poll = time + POLL_SECONDS
            own.append(self._ports(time))
            if self.gpus:
                own.append(GpusRead(tuple(self._reading(index, time) for index in range(self.gpus))))
        for event in (*own, *events):
            self.state.apply(event, now)
        self.state.expire(now)
        self.snapshot, _, errors = self._assessor.assess(now)
        assert not errors, errors

    def scrape(self, *, groups=True):
        return scrape_of(self.snapshot, groups=groups)

    def evidence(self, job=None, *, is_limited=False):
        """As `/evidence` serves it."""
        snapshot = without_code(self.snapshot) if is_limited else self.snapshot
        return Evidence(snapshot, is_limited=is_limited).encode(snapshot.at.mono, job)

    def raise_xid(self, gpu, time):
        at, uuid = self.instant(time).wall, self.gpu_uuid(gpu)
        self.xids.append(XidReported(reporter="kernel", xid=119, severity=xid_severity(119), time=at, uuid=uuid))

    def _ports(self, time):
        return PortsRead(
            tuple(
                PortReading(
                    device=device,
                    port="1",
                    is_active=True,
                    transmitted_bytes=int(time % 1e6 * rate),
                    received_bytes=int(time % 1e6 * rate),
                    fatal_errors={"link_downed": self.port_errors[device]},
                )
                for device, rate in ((USED_PORT, GIB), (UNUSED_PORT, 100))
            )
        )

    def _reading(self, index, time):
        utilization = float(index not in self.idle_gpus)
        if not self._all_readings:
            return GpuReading(index=index, uuid=self.gpu_uuid(index), utilization=utilization)
        elapsed = time % 1e6
        return GpuReading(
            index=index,
            uuid=self.gpu_uuid(index),
            utilization=utilization,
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
