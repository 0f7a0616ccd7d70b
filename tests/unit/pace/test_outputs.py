"""A slow job's pace on its way through the daemon, `/evidence` and the bundle."""

import json
import random
from collections import Counter

import msgspec
import pytest

from benchmarks.fuzz_targets import fuzz_pace
from lab.simulation.inspected import whole
from lab.simulation.job import Job
from lab.simulation.large_job import slow_job
from lab.simulation.schedule import Layout
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.inspection.wire import encode_bundle
from nccl_exporter.live.pace_watch import read_pace
from nccl_exporter.outputs.inspected import as_json, as_text
from nccl_exporter.outputs.metrics import jobs
from nccl_exporter.sources.bundles import decode_bundle


@pytest.fixture(scope="module")
def slow():
    return slow_job(16, culprit=10)


def samples(node):
    [job] = node.snapshot.jobs
    return [
        (metric.name, labels[2:], value) for metric, labels, value in jobs.samples(job, node.name) if value is not None
    ]


def test_inspect_leads_with_the_slowdown_and_a_bundle_keeps_it(slow):
    job = whole(slow)
    first, second, *_ = as_text.one_job(job).splitlines()
    assert first.startswith("RUNNING research/llama: steps take 46% longer since ")
    assert second.startswith("Rank 10 on llama-node-1 holds the others up: it waits for its DataLoader 3")
    expected = {"cause": "rank", "ranks": [10], "activity": "data", "frame": "train.py:84 in main"}
    assert json.loads(as_json.one_job(job))["pace"] == expected | {"slowdown": pytest.approx(1.46, abs=0.01)}
    saved = WholeJob(decode_bundle([encode_bundle(job.bundle)]))
    assert [rank.pace for rank in saved.ranks.values()] == [rank.pace for rank in job.ranks.values()]


def test_a_job_that_does_not_run_has_no_pace():
    job = slow_job(8, culprit=1)
    job.halt(3)
    job.run(20)
    assert json.loads(as_json.one_job(whole(job)))["pace"] is None
    assert [rank.pace for rank in whole(job).ranks.values()] == [None] * 8


def test_each_node_exports_the_slowdown_and_only_one_the_reason(slow):
    victims, culprits = ({name: (labels, value) for name, labels, value in samples(node)} for node in slow.nodes)
    for node in (victims, culprits):
        assert node["nccl_job_slowdown_ratio"][1] == pytest.approx(1.46, abs=0.01)
        assert node["nccl_job_step_seconds"][1] == pytest.approx(0.6, abs=0.02)
    assert not {"nccl_job_slow_info", "nccl_rank_late_info"} & set(victims)
    doing = "waits for its DataLoader, at train.py:84 in main"
    assert culprits["nccl_rank_late_info"] == (("10", "data", "train.py:84 in main", doing), 1)
    assert culprits["nccl_job_slow_info"][0][1:] == ("rank", f"Rank 10 on llama-node-1 holds the others up: it {doing}")


def test_it_adds_at_most_80_series_for_8_ranks(slow):
    plain = Job(Layout(1, 1, 16), start=700)
    plain.run(16, tick=4)
    added = Counter(name for name, *_ in samples(slow.nodes[1])) - Counter(name for name, *_ in samples(plain.nodes[1]))
    assert added["nccl_rank_activity_seconds_total"] == 8 * 6
    # At worst every rank is also in a pipeline, and late.
    assert added.total() + 2 * 8 <= 80


@pytest.mark.parametrize("text", [b"[]", b'{"recent":{}}', b'{"steps":-1}', b'{"frames":[["\xff","f",1]]}'])
def test_a_pace_that_cannot_be_read_is_left_out(text):
    assert read_pace(msgspec.Raw(text), 0) is None


def test_odd_values_in_a_pace_break_no_report():
    chance = random.Random(1)
    for _ in range(40):
        fuzz_pace(b"\0" + chance.randbytes(5))
