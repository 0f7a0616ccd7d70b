"""How a metric is declared. The declarations are also the source of the metrics reference."""

from typing import NamedTuple


class Buckets(NamedTuple):
    """A histogram's value: cumulative counts by upper bound, the last being `+Inf`, and the sum."""

    cumulative: list[tuple[str, float]]
    total: float


class Metric(NamedTuple):
    name: str
    labels: tuple[str, ...]
    help: str
    is_histogram: bool = False

    @property
    def kind(self) -> str:
        return "histogram" if self.is_histogram else "counter" if self.name.endswith("_total") else "gauge"


# A sample whose value is None is left out: what is not known is absent, never 0.
Sample = tuple[Metric, tuple[str, ...], float | Buckets | None]
