"""How a metric is declared. The declarations are also the source of the metrics reference."""

from typing import Literal, NamedTuple


class Buckets(NamedTuple):
    """A histogram's value: cumulative counts by upper bound, the last being `+Inf`, and the sum."""

    cumulative: list[tuple[str, float]]
    total: float


class Metric(NamedTuple):
    name: str
    kind: Literal["gauge", "counter", "histogram"]
    labels: tuple[str, ...]
    help: str


# A sample whose value is None is left out: what is not known is absent, never 0.
Sample = tuple[Metric, tuple[str, ...], float | Buckets | None]
