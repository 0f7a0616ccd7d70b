"""This node's RDMA ports: their latest readings, and when one that was in use broke down."""

from collections import deque
from collections.abc import Iterator

from nccl_exporter.events.base import Instant
from nccl_exporter.events.hardware import Breakdown, PortReading, PortsRead
from nccl_exporter.limits import MIB

# A subnet manager's queries move kilobytes in this time, and a training job gigabytes.
_IN_USE_BYTES, _IN_USE_SECONDS = 16 * MIB, 300.0
# After a longer gap between two readings, it is not known when a change came.
_LONGEST_GAP = 30.0
# A repeat within this time continues a run, which is dated by its first. A job may outlive a flap and fall to the
# next, but a counter that keeps rising while it trains explains nothing.
_RUN_GAP, _FLAP_GAP = 120.0, 25.0
_BREAKDOWNS_KEPT = 64


class _Port:
    def __init__(self, reading: PortReading, now: Instant) -> None:
        self.reading, self._read_at = reading, now.mono
        self._traffic: deque[tuple[float, int]] = deque()
        self._last_seen: dict[str, float] = {}  # each kind of breakdown
        self.fell_unseen = False  # it has just gone down, and nothing tells whether it was in use
        self.breakdowns: deque[Breakdown] = deque(maxlen=_BREAKDOWNS_KEPT)

    def update(self, reading: PortReading, now: Instant) -> None:
        before, is_dated = self.reading, now.mono - self._read_at <= _LONGEST_GAP
        self.reading, self._read_at = reading, now.mono
        self._traffic.append((now.mono, max(_traffic(reading) - _traffic(before), 0)))
        while self._traffic[0][0] < now.mono - _IN_USE_SECONDS:
            self._traffic.popleft()
        risen = [name for name, count in reading.fatal_errors.items() if count > before.fatal_errors.get(name, count)]
        went_down = (before.is_active and not reading.is_active) or "link_downed" in risen
        self.fell_unseen = went_down and not before.counts_traffic
        if not went_down and not risen:
            return
        what, gap = ("went down", _FLAP_GAP) if went_down else (f"counted {risen[0]}", _RUN_GAP)
        is_new, self._last_seen[what] = now.mono - self._last_seen.get(what, float("-inf")) > gap, now.mono
        if is_new and is_dated and sum(moved for _, moved in self._traffic) >= _IN_USE_BYTES:
            self.breakdowns.append(Breakdown(device=reading.name, what=what, at=now.wall))


def _traffic(reading: PortReading) -> int:
    return (reading.transmitted_bytes or 0) + (reading.received_bytes or 0)


class PortState:
    def __init__(self, now: Instant) -> None:
        self.readings: tuple[PortReading, ...] | None = None
        self.watched_since = now.wall  # with no gap in which a breakdown could have been missed
        self._read_at = now.mono
        self._ports: dict[str, _Port] = {}

    def apply(self, event: PortsRead, now: Instant) -> None:
        self.readings = event.ports
        if self._ports and (event.ports is None or now.mono - self._read_at > _LONGEST_GAP):
            self.watched_since = now.wall
        self._read_at = now.mono
        if event.ports is None:
            return
        listed = {reading.name: reading for reading in event.ports}
        for name, port in list(self._ports.items()):
            if name not in listed and port.reading.device in event.unreadable:
                self.watched_since = now.wall
                continue
            # An adapter that fails altogether leaves sysfs.
            gone = PortReading(device=port.reading.device, port=port.reading.port, is_active=False)
            port.update(listed.get(name, gone), now)
            if port.fell_unseen:
                self.watched_since = now.wall
            if name not in listed and not port.breakdowns:
                del self._ports[name]
        self._ports |= {name: _Port(reading, now) for name, reading in listed.items() if name not in self._ports}

    def breakdowns(self) -> Iterator[Breakdown]:
        for port in self._ports.values():
            yield from port.breakdowns
