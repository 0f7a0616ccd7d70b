"""Plain lines are written without the Prometheus client, and must be as it would write them."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.openmetrics.exposition import generate_latest as generate_openmetrics

from nccl_exporter.outputs.metrics import catalogue as m
from nccl_exporter.outputs.metrics.exposition import family
from nccl_exporter.outputs.metrics.scrape import Scrape

NUMBERS = st.floats() | st.integers(-(2**64), 2**64) | st.booleans() | st.floats(9e5, 2e7)
LABELS = st.text("a{}0%é ") | st.text('a"\\\n')


@pytest.mark.parametrize("encode", [generate_latest, generate_openmetrics])
@pytest.mark.parametrize("metric", [m.LOG_FILES, m.TIMEOUTS, m.RANK_INFO])
@given(data=st.data())
def test_the_body_is_the_librarys(encode, metric, data):
    values = data.draw(st.dictionaries(st.tuples(*[LABELS] * len(metric.labels)), NUMBERS, min_size=1, max_size=2))
    scrape = Scrape({metric: values}, is_openmetrics=encode is generate_openmetrics, is_gzipped=False)
    families = [family(metric, values), family(m.TIME, {(): 1.78e9})]
    assert b"".join(scrape.body(1.78e9)) == encode(SimpleNamespace(collect=lambda: families))
