"""This node's GPUs: their latest readings, and what has to be remembered between readings."""

import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nccl_exporter import limits
from nccl_exporter.events.base import Instant
from nccl_exporter.events.gpus import (
    GpuEvent,
    GpuReading,
    GpusRead,
    KernelLogOpened,
    OomKilled,
    XidReported,
)
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.xids import XidSeverity

# Reports of one Xid on one GPU by NVML and by the kernel log are one error when they are this close.
SAME_XID_SECONDS = 30.0
# A failed GPU may repeat its Xid for as long as it is asked anything. The first of such a run dates the failure.
_XID_RUN_GAP = 120.0
_RESETS = ("reset", "reboot", "drain_and_reset", "bus_reset", "system_reboot")
# These come on a board that links them all. Their PCIe cousins end in `PCIe` or `NVL`, and need a bridge.
_ALWAYS_LINKED = re.compile(r"SXM|HBM3$|\b(?:H20|H200|H800|G?B[23]00)$")


class Tally(NamedTuple):
    total: int = 0
    last_time: float | None = None

    def add(self, count: int, time: float) -> "Tally":
        return Tally(self.total + count, max(time, self.last_time or time))


class XidView(NamedTuple):
    gpu: int | None
    uuid: str
    pci_bus_id: str
    xid: int
    severity: XidSeverity
    tally: Tally
    run_began: float


class GpuView(NamedTuple):
    readings: tuple[GpuReading, ...] = ()
    nvlinks_down: Mapping[str, int] = {}  # by uuid
    xids: tuple[XidView, ...] = ()
    oom_kills: Tally | None = None


@dataclass
class _XidHistory:
    """One code on one GPU."""

    pci_bus_id: str
    uuid: str = ""
    tallies: dict[XidSeverity, Tally] = field(default_factory=dict)
    # Times of the errors that only `leader` has reported so far.
    unconfirmed: deque[float] = field(default_factory=lambda: deque(maxlen=limits.XID_BURST))
    leader: str = ""
    run_began: float = 0.0

    def record(self, report: XidReported) -> None:
        self.uuid = report.uuid or self.uuid
        if all(report.time > (tally.last_time or 0) + _XID_RUN_GAP for tally in self.tallies.values()):
            self.run_began = report.time
        # A repeat still sets its time: the kernel log may grade as critical what NVML could not grade.
        count = 0 if self._repeats_other_reporter(report) else 1
        self.tallies[report.severity] = self.tallies.get(report.severity, Tally()).add(count, report.time)

    def _repeats_other_reporter(self, report: XidReported) -> bool:
        while self.unconfirmed and self.unconfirmed[0] < report.time - SAME_XID_SECONDS:
            self.unconfirmed.popleft()
        if not self.unconfirmed or self.leader == report.reporter:
            self.leader = report.reporter
            self.unconfirmed.append(report.time)
            return False
        if self.unconfirmed[0] > report.time + SAME_XID_SECONDS:
            return False  # an old record, replayed from the kernel's buffer
        self.unconfirmed.popleft()
        return True


class GpuState:
    def __init__(self) -> None:
        self.readings: tuple[GpuReading, ...] = ()
        self._known: dict[str, GpuReading] = {}
        self._most_nvlinks: dict[str, int] = {}
        self._xids: dict[tuple[str, int], _XidHistory] = {}
        self._oom_kills: Tally | None = None
        self.read_at = 0.0  # monotonic
        self._reset_calls: dict[str, Breakdown] = {}
        self._view: GpuView | None = None

    def apply(self, event: GpuEvent, now: Instant) -> None:
        self._view = None
        match event:
            case GpusRead():
                self._note_reset_calls(event.gpus, now)
                self.read_at = now.mono
                self.readings = self._with_vanished(event.gpus) if event.gpus else ()
                self._remember_nvlinks()
            case XidReported():
                key = (event.pci_bus_id or event.uuid, event.xid)
                if key in self._xids or len(self._xids) < limits.XID_SERIES or event.severity is XidSeverity.CRITICAL:
                    self._xids.setdefault(key, _XidHistory(event.pci_bus_id)).record(event)
            case KernelLogOpened():
                self._oom_kills = self._oom_kills or Tally()
            case OomKilled():
                self._oom_kills = (self._oom_kills or Tally()).add(1, min(event.time, now.wall))

    def view(self) -> GpuView:
        if self._view is None:
            down = {
                gpu.uuid: self._most_nvlinks[gpu.uuid] - gpu.nvlinks_up
                for gpu in self.readings
                if gpu.nvlinks_up is not None
            }
            self._view = GpuView(self.readings, down, self._xid_views(), self._oom_kills)
        return self._view

    def breakdowns(self) -> Iterator[Breakdown]:
        for xid in self.view().xids:
            if xid.severity is XidSeverity.CRITICAL:
                device = f"GPU {xid.pci_bus_id or xid.uuid if xid.gpu is None else xid.gpu}"
                yield Breakdown(device=device, what=f"reported Xid {xid.xid}", at=xid.run_began, gpu_uuid=xid.uuid)
        yield from self._reset_calls.values()

    def _note_reset_calls(self, gpus: tuple[GpuReading, ...], now: Instant) -> None:
        """Without the kernel log this may be a failed GPU's only sign. One that was there at first has no date."""
        sound = {gpu.uuid for gpu in self.readings if gpu.recovery_action in (None, "none") and not gpu.lost}
        for gpu in gpus:
            if gpu.uuid in sound and gpu.recovery_action in _RESETS:
                self._reset_calls[gpu.uuid] = Breakdown(
                    device=f"GPU {gpu.index}", what="called for a reset", at=now.wall, gpu_uuid=gpu.uuid
                )

    def _with_vanished(self, gpus: tuple[GpuReading, ...]) -> tuple[GpuReading, ...]:
        """A driver that is opened anew omits a lost GPU, or lists it with no uuid. It keeps the name it had."""
        named = {gpu.uuid: gpu for gpu in gpus if gpu.uuid}
        vanished = [
            GpuReading(
                index=old.index,
                uuid=old.uuid,
                lost=True,
                model=old.model,
                pci_bus_id=old.pci_bus_id,
                driver_version=old.driver_version,
            )
            for old in self._known.values()
            if old.uuid not in named
        ]
        self._known.update(named)
        accounted_for = {gpu.index for gpu in vanished}
        nameless = [gpu for gpu in gpus if not gpu.uuid and gpu.index not in accounted_for]
        return tuple(sorted([*named.values(), *vanished, *nameless], key=lambda gpu: gpu.index))

    def _remember_nvlinks(self) -> None:
        """NVML shows a failed link and one that was never cabled alike, so learn how many there should be.

        That is the most this GPU has had, or what most GPUs of its model here have, which covers a link that
        failed before the daemon started. A card with none up may simply have no bridge, so it borrows no count.
        """
        for gpu in self.readings:
            if gpu.nvlinks_up is None:
                continue
            counts = Counter(other.nvlinks_up for other in self.readings if other.model == gpu.model)
            usual, holders = counts.most_common(1)[0]
            is_linked = gpu.nvlinks_up or _ALWAYS_LINKED.search(gpu.model)
            borrowed = usual if usual and is_linked and holders > counts.total() / 2 else 0
            self._most_nvlinks[gpu.uuid] = max(self._most_nvlinks.get(gpu.uuid, 0), gpu.nvlinks_up, borrowed)

    def _xid_views(self) -> tuple[XidView, ...]:
        """Named late, since the kernel log knows a GPU by its address and may speak before NVML does."""
        by_address = {gpu.pci_bus_id or gpu.uuid: gpu for gpu in self._known.values()}
        views = []
        for (address, xid), history in self._xids.items():
            gpu = by_address.get(address)
            index, uuid = (gpu.index, gpu.uuid) if gpu else (None, history.uuid)
            for severity, tally in history.tallies.items():
                views.append(XidView(index, uuid, history.pci_bus_id, xid, severity, tally, history.run_began))
        return tuple(views)
