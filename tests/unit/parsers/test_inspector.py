import json

import pytest

from nccl_exporter.parsers.inspector import parse_inspector_line


@pytest.mark.parametrize("kind", ["coll", "p2p"])
@pytest.mark.parametrize(("source", "counts"), [("kernel_gpu", True), ("kernel_cpu", False), ("collective_cpu", False)])
def test_only_what_the_gpu_timed_counts(kind, source, counts):
    fields = {"": "AllReduce", "_msg_size_bytes": 8, "_exec_time_us": 5, "_timing_source": source}
    record = {"metadata": {}, f"{kind}_perf": {kind + key: value for key, value in fields.items()}}
    assert (parse_inspector_line(json.dumps(record).encode()) is not None) is counts
