"""`make bench-stragglers` does this with the shipped timings, and beside healthy jobs."""

import pytest

from lab import stragglers

ON = ("stand-in",)


@pytest.fixture(scope="module")
def findings(platform, tmp_path_factory):
    names = ("lag", "slow-timed", "ahead-but-one")
    return stragglers.run(tmp_path_factory.mktemp("stragglers"), names, seconds=150, speed=15)


def test_a_late_host_is_found_without_timing_and_no_latency_is_claimed(findings):
    assert (findings["lag"].alerted, findings["lag"].latency) == ({1}, None), findings["lag"]


def test_a_rank_that_alone_waits_for_its_gpu_to_log_the_loss_is_not_named(findings):
    found = findings["ahead-but-one"]
    assert found.shares[0] < min(found.shares[rank] for rank in (1, 2, 3)) - 0.25, found
    assert found.alerted == set(), found


def test_a_slow_gpu_is_found_with_timing_and_the_latency_is_the_recorders(findings):
    found = findings["slow-timed"]
    assert found.alerted == {1}, found
    assert found.latency == pytest.approx(found.recorded_latency, rel=0.1)
