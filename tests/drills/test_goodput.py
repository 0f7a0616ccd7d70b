"""Real jobs on two nodes go through every phase. `make bench-goodput` does this with the shipped timings."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.goodput import PhasedJob
from lab.platforms import Gloo, StandIn

pytestmark = pytest.mark.torch

SECONDS = 24
CASES = {
    "restarted": (StandIn, {"disturbed": True}),
    "passive": (Gloo, {"probe": False, "forks": False}),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if reason := StandIn.why_unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("goodput")

    def run(name):
        platform, options = CASES[name]
        with PhasedJob(folder / name, platform, seconds=SECONDS, speed=3, **options) as job:
            return job.run()

    with ThreadPoolExecutor() as pool:
        return dict(zip(CASES, pool.map(run, CASES), strict=True))


def test_every_phase_is_right_though_each_daemon_and_prometheus_are_killed(outcomes):
    outcome = outcomes["restarted"]
    assert (outcome.misses(), outcome.error_of_sum < 0.02) == ({}, True), str(outcome)
    assert (outcome.row["failures"], outcome.row["saves"], outcome.row["redone_is_known"]) == (1, 1, True)


def test_without_the_probe_what_cannot_be_told_is_unknown(outcomes):
    outcome = outcomes["passive"]
    assert outcome.error_of_sum < 0.02, str(outcome)
    assert [outcome.said[phase] for phase in ("checkpointing", "waiting", "paused")] == [0, 0, 0]
    assert {phase for phase, off in outcome.misses().items() if off > 0} == {"unknown"}, str(outcome)
    assert outcome.misses().keys().isdisjoint({"training", "stalled"}), str(outcome)
