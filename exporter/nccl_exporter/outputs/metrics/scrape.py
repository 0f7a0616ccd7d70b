"""The body of a scrape. All but the node's time is rendered and compressed once for each snapshot."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics.base import Metric
from nccl_exporter.outputs.metrics.exposition import Values, family

_GZIP = 16 + zlib.MAX_WBITS
_FASTEST = 1
_END = b"# EOF\n"
_NUMBERS = (int, float)
_NEEDS_ESCAPING = re.compile(r'["\\\n]')
_SPELT_AS_IN_PYTHON = 1e6  # Go switches to exponents sooner.


class _Listed(Collector):
    def __init__(self, families: Iterable[Family]) -> None:
        self._families = families

    def collect(self) -> Iterable[Family]:
        return self._families


class Scrape:
    def __init__(
        self, series: Mapping[Metric, Values], others: Iterable[Family] = (), *, is_openmetrics: bool, is_gzipped: bool
    ) -> None:
        self._is_openmetrics = is_openmetrics
        self._packer = zlib.compressobj(_FASTEST, wbits=_GZIP) if is_gzipped else None
        # One metric at a time, so that only the bytes stay in memory.
        texts = self._texts(series, others)
        self._start = b"".join(map(self._packer.compress, texts) if self._packer else texts)
        if self._packer:
            self._start += self._packer.flush(zlib.Z_SYNC_FLUSH)

    def body(self, time: float) -> list[bytes]:
        """The rules take an old time for a slow clock."""
        end = self._text(m.TIME, {(): round(time, 3)}) + (_END if self._is_openmetrics else b"")
        if self._packer:
            packer = self._packer.copy()
            end = packer.compress(end) + packer.flush()
        return [self._start, end]

    def _texts(self, series: Mapping[Metric, Values], others: Iterable[Family]) -> Iterator[bytes]:
        for metric in sorted(series):
            if metric is not m.TIME:
                yield self._text(metric, series[metric])
        yield _by_the_library(others, self._is_openmetrics)

    def _text(self, metric: Metric, values: Values) -> bytes:
        """The library takes five times as long over a plain line, so it writes only the others."""
        if metric.is_histogram or _NEEDS_ESCAPING.search("".join(chain.from_iterable(values))):
            return _by_the_library([family(metric, values)], self._is_openmetrics)
        line = _line_format(metric).format
        lines = [line(_number(value), *labels) for labels, value in values.items() if isinstance(value, _NUMBERS)]
        return _heading(metric, self._is_openmetrics) + "".join(lines).encode()


def _by_the_library(families: Iterable[Family], is_openmetrics: bool) -> bytes:
    encode = generate_openmetrics if is_openmetrics else generate_latest
    text: bytes = encode(_Listed(families))
    return text.removesuffix(_END)


@cache
def _heading(metric: Metric, is_openmetrics: bool) -> bytes:
    return _by_the_library([family(metric, {})], is_openmetrics)


@cache
def _line_format(metric: Metric) -> str:
    """It takes the value, and then those of the labels."""
    places = {name: place for place, name in enumerate(metric.labels, 1)}
    labels = ",".join(f'{name}="{{{places[name]}}}"' for name in sorted(places))
    return metric.name + ("{{" + labels + "}}" if labels else "") + " {0}\n"


def _number(value: float) -> str:
    text: str = repr(float(value)) if 0 <= value < _SPELT_AS_IN_PYTHON else floatToGoString(value)  # type: ignore[no-untyped-call]
    return text
