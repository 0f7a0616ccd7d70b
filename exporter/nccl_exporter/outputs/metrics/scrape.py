"""The body of a scrape. All but the node's time is rendered and compressed once for each snapshot."""

import zlib
from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics
from prometheus_client.registry import Collector

from nccl_exporter.outputs.metrics import catalogue as m

_GZIP = 16 + zlib.MAX_WBITS


class _Listed(Collector):
    def __init__(self, families: Iterable[Family]) -> None:
        self._families = families

    def collect(self) -> Iterable[Family]:
        return self._families


class Scrape:
    def __init__(self, families: Iterable[Family], *, is_openmetrics: bool, is_gzipped: bool) -> None:
        self._encode = generate_openmetrics if is_openmetrics else generate_latest
        self._packer = zlib.compressobj(wbits=_GZIP) if is_gzipped else None
        # One family at a time, so that only the bytes stay in memory.
        texts = (self._text(family).removesuffix(b"# EOF\n") for family in families if family.name != m.TIME.name)
        self._start = b"".join(map(self._packer.compress, texts) if self._packer else texts)
        if self._packer:
            self._start += self._packer.flush(zlib.Z_SYNC_FLUSH)

    def body(self, time: float) -> list[bytes]:
        """The rules take an old time for a slow clock."""
        end = self._text(GaugeMetricFamily(m.TIME.name, m.TIME.help, round(time, 3)))
        if self._packer:
            packer = self._packer.copy()
            end = packer.compress(end) + packer.flush()
        return [self._start, end]

    def _text(self, family: Family) -> bytes:
        text: bytes = self._encode(_Listed([family]))
        return text
