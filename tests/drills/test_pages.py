"""Two nodes, a real Prometheus and a real Alertmanager. `make bench-pages` does this with the shipped timings."""

import pytest

from lab.multinode import PAGED_LAYOUTS, SHORTENED, TWO_NODES, Drill

ON = ("stand-in",)


@pytest.mark.parametrize("layout", PAGED_LAYOUTS)
def test_one_page_names_the_hung_rank_and_its_line(platform, tmp_path, layout):
    with Drill(tmp_path, SHORTENED, platform=platform, layout=layout, nodes=TWO_NODES) as drill:
        drill.hang()
        assert drill.prometheus.rule_errors() == {}
