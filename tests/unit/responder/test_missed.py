"""Which of the pages that Prometheus remembers become incidents."""

import pytest

from nccl_exporter.responder.page_history import PastPage
from tests.support.inspected import running
from tests.support.responding import kill_all, responding, restart


@pytest.fixture
def scene(tmp_path):
    with responding(running(start=1000), tmp_path) as scene:
        scene.alerts, scene.is_page_due = {"NcclJobFailed"}, False
        yield scene


def remember(scene, began=None, cause="", attempt=1000.5):
    """As of now. With a cause it is a failure."""
    now = scene.job.now
    page = PastPage(not cause, began or now, now, attempt, began or now, 8, cause, [], [])
    scene.past_pages = [*(each for each in scene.past_pages if each.is_stall != page.is_stall), page]


def outcomes(scene):
    return [(each.cause, each.outcome) for each in scene.incidents]


def test_each_crash_of_a_loop_is_recorded_once_and_the_last_by_its_nodes(scene):
    attempt = 1000.5
    for _ in range(2):
        remember(scene, cause="cuda_oom", attempt=attempt)
        restart(scene.job)
        attempt = scene.job.now + 0.5
        scene.follow(60)
    kill_all(scene.job, logged=True)
    remember(scene, cause="process_killed", attempt=attempt)
    scene.follow(60)
    scene.job.launch(scene.job.nodes)
    scene.follow(60)
    assert outcomes(scene) == [("cuda_oom", "restarted")] * 2 + [("process_killed", "failed")]


def test_a_stall_and_the_timeout_that_ended_it_are_one_incident(scene):
    began = scene.job.now
    scene.job.halt(5)
    scene.job.run(60)
    remember(scene, began)
    scene.job.run(5)
    remember(scene, cause="collective_timeout")
    restart(scene.job)
    scene.follow(60)
    assert outcomes(scene) == [("unknown", "restarted")]


def test_a_missed_crash_comes_before_the_stall_that_is_seen_in_the_same_look(scene):
    remember(scene, cause="cuda_oom")
    restart(scene.job)
    scene.job.run(10)
    scene.job.halt(5)
    scene.job.run(15)
    scene.page()
    scene.follow(30)
    assert outcomes(scene) == [("cuda_oom", "restarted"), ("stuck", "open")]


def test_a_stall_that_was_followed_is_not_recorded_again(scene):
    began = scene.job.now
    scene.job.halt(5)
    scene.job.run(30)
    scene.page()
    scene.job.resume()
    scene.job.run(15)  # Prometheus lags.
    remember(scene, began)
    scene.follow(60)
    assert outcomes(scene) == [("stuck", "recovered")]


@pytest.mark.parametrize(("cause", "then"), [("application_error", lambda job: None), ("terminated", restart)])
def test_an_error_that_was_survived_and_a_cancellation_are_no_incidents(scene, cause, then):
    remember(scene, cause=cause)
    then(scene.job)
    scene.follow(60)
    assert scene.incidents == []
