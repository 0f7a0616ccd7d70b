"""A snapshot as Prometheus metric families, built afresh from each so that what has ended disappears."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family

from nccl_exporter import __version__
from nccl_exporter.live.snapshot import Snapshot
from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics import gpus, jobs, ports, stalls
from nccl_exporter.outputs.metrics.base import Buckets, Metric, Sample

# By label values, since two equal series would spoil the scrape for every job on the node.
Values = dict[tuple[str, ...], float | Buckets]


def samples(snapshot: Snapshot, *, groups: bool = True, address: str = "") -> Iterator[Sample]:
    health = snapshot.health
    yield m.TIME, (), round(snapshot.at.wall, 3)
    yield m.BUILD_INFO, (__version__, snapshot.node), 1
    yield m.ADDRESS, (address,), 1 if address else None
    for collector in health.collectors:
        yield m.COLLECTOR_UP, (collector.name,), collector.up
        yield m.COLLECTOR_EXPECTED, (collector.name,), collector.expected
        yield m.COLLECTOR_LAST_SUCCESS, (collector.name,), collector.last_success
    for labels, count in sorted(health.dropped.items()):
        yield m.DROPPED, labels, count
    if health.logs:
        yield m.LOG_FILES, (), health.logs.files
        yield m.LOG_READ_BYTES, (), health.logs.read_bytes
        yield m.LOG_UNREAD_BYTES, (), health.logs.unread_bytes
    for labels, seconds in snapshot.stalled_gpu_seconds.items():
        yield m.STALLED_GPU_SECONDS, labels, seconds
    for job in snapshot.jobs:
        yield from jobs.samples(job, snapshot.node, groups=groups)
        yield from stalls.samples(job, snapshot.node)
    yield from gpus.samples(snapshot.gpus)
    yield from ports.samples(snapshot.ports)


def series(snapshot: Snapshot, *, groups: bool = True, address: str = "") -> dict[Metric, Values]:
    values: defaultdict[Metric, Values] = defaultdict(dict)
    for metric, labels, value in samples(snapshot, groups=groups, address=address):
        if value is not None:
            values[metric][labels] = value
    return values


def family(metric: Metric, values: Values) -> Family:
    histograms = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
    plain = (CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily)(
        metric.name, metric.help, labels=metric.labels
    )
    for labels, value in values.items():
        if isinstance(value, Buckets):
            histograms.add_metric(labels, value.cumulative, value.total)
        else:
            plain.add_metric(labels, float(value))
    return histograms if metric.kind == "histogram" else plain
