"""A job's collective durations and bus bandwidth."""

from bisect import bisect_left
from typing import NamedTuple

from nccl_exporter import limits
from nccl_exporter.events.collectives import size_class

BUCKET_BOUNDS = (0.0001, 0.0005, 0.002, 0.008, 0.03, 0.125, 0.5, 2.0, 8.0)


class Histogram(NamedTuple):
    counts: tuple[int, ...] = (0,) * (len(BUCKET_BOUNDS) + 1)
    total: float = 0.0


class Latency:
    def __init__(self) -> None:
        self.histograms: dict[tuple[str, str, str], Histogram] = {}  # by op, size class and method
        self.bus_bandwidth: dict[tuple[str, str], float] = {}

    def observe(self, op: str, size_bytes: int, seconds: float, method: str, bandwidth: float | None = None) -> bool:
        """Returns False when the observation would need one series too many."""
        key = (op, size_class(size_bytes), method)
        if key not in self.histograms and len(self.histograms) >= limits.LATENCY_SERIES_PER_JOB:
            return False
        before = self.histograms.get(key, Histogram())
        counts = list(before.counts)
        counts[bisect_left(BUCKET_BOUNDS, seconds)] += 1
        self.histograms[key] = Histogram(tuple(counts), before.total + seconds)
        if bandwidth is not None:
            self.bus_bandwidth[key[:2]] = bandwidth
        return True
