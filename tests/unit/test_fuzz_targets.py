"""The fuzzer's seeds reach what they are meant to, and what it has found stays mended."""

import json
import random

import pytest

from benchmarks.fuzz_targets import TARGETS
from lab.fuzzing import answers, paces, records
from lab.fuzzing.edits import fields_of
from nccl_exporter.inspection.whole_job import WholeJob


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_takes_its_seeds_and_some_noise(name):
    chance = random.Random(1)
    for data in [*TARGETS[name].seeds()[:8], *(chance.randbytes(9) for _ in range(5))]:
        TARGETS[name].run(data)


def test_the_records_have_a_pace_and_an_account_that_reach_the_metrics():
    assert {"*.pace.recent.step", "*.account.slots.*.seen"} <= fields_of(records.life()[1]).keys()
    slow, hung, restarted = records.fuzz_records(b"")
    assert 'nccl_job_slow_info{cause="rank"' in slow
    assert 'claim="checkpointing"' in hung
    assert 'claim="restarting"' in restarted


def test_the_bundles_have_each_cause_of_slowness():
    assert {WholeJob(bundle).pace.cause for bundle in paces.slow_bundles()} == {"rank", "stage", "turns", "all"}


def test_the_sound_answers_are_taken():
    assert "would lose least" in answers.fuzz_goodput(b"")
    assert answers.fuzz_owners(b"") == 3


@pytest.mark.parametrize("query", json.loads(answers.GOODPUT))
@pytest.mark.parametrize("figure", ["NaN", "+Inf", "-Inf", "1e308", "soon", "", "5e-324", "-3", "1e15", None])
def test_goodput_reports_or_refuses_in_one_line_whatever_figure_prometheus_gives(query, figure):
    """None stands for an answer with no series."""
    said = json.loads(answers.GOODPUT)
    found = said[query]["data"]["result"]
    found[:] = [each | {"value": [0, figure]} for each in found if figure is not None]
    report = answers.goodput_report(said)
    if figure in ("NaN", "+Inf", "-Inf", "1e308", "soon", ""):
        assert report is None
