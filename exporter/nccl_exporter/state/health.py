"""How the exporter itself is doing."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from nccl_exporter.events.base import CollectorHealth, Instant
from nccl_exporter.events.files import LogTotals

SILENCE = 30.0


class CollectorView(Struct, frozen=True):
    name: str
    up: bool
    expected: bool
    detail: str
    last_success: float | None = None


class HealthView(NamedTuple):
    collectors: tuple[CollectorView, ...]
    dropped: dict[tuple[str, str], int]
    logs: LogTotals | None


class Health:
    def __init__(self, collectors: Iterable[str], now: float) -> None:
        self._reports: dict[str, CollectorHealth | None] = dict.fromkeys(collectors)
        self._reported_at = dict.fromkeys(self._reports, now)
        self._last_success: dict[str, float] = {}
        self.dropped: Counter[tuple[str, str]] = Counter()
        self.logs: LogTotals | None = None

    def report(self, health: CollectorHealth, now: Instant) -> None:
        self._reports[health.collector] = health
        self._reported_at[health.collector] = now.mono
        if health.up:
            self._last_success[health.collector] = now.wall

    def collector(self, name: str, now: float) -> CollectorView | None:
        """None for a collector that is off, or is still making its first pass."""
        if now - self._reported_at.get(name, now) > SILENCE:
            return CollectorView(name, False, True, "it has stopped answering", self._last_success.get(name))
        report = self._reports.get(name)
        if report is None:
            return None
        return CollectorView(name, report.up, report.expected, report.detail, self._last_success.get(name))

    def view(self, now: float) -> HealthView:
        collectors = tuple(filter(None, (self.collector(name, now) for name in self._reports)))
        return HealthView(collectors, dict(self.dropped), self.logs)
