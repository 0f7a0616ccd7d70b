from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.log_lines import (
    OOM,
    caught,
    failed,
    raised,
    read,
    steps,
    timeout,
    timeouts,
)
from lab.log_stories import BUG, STORIES, TIMEOUT, world
from nccl_exporter.live.log_watch import LogWatch
from nccl_exporter.postmortem.account import account_of_log
from nccl_exporter.postmortem.analysis import analyse


@pytest.mark.parametrize("story", STORIES)
def test_story(story):
    text, cause, suspects = STORIES[story]
    verdict = account_of_log(read(text), whole_job=True).verdict
    assert (verdict.cause, verdict.suspects, verdict.failed) == (cause, suspects, cause != "none")


def test_one_node_blames_nobody_for_silence():
    log = read(timeouts(0, 1, 3))
    assert account_of_log(log, whole_job=False).verdict.suspects == ()
    assert "every rank" in account_of_log(log, whole_job=True).verdict.assumption


def test_a_failure_that_a_restart_overcame_is_still_reported():
    analysis = analyse(read(timeouts(0, 1) + steps(1, 3)), ())
    assert (analysis.verdict.failed, analysis.resumed) == (True, True)


def test_the_daemon_keeps_no_exception_text():
    job = SimpleNamespace(log=read(raised("ValueError: private", 1)), log_events=1, log_changes=1, ranks=list)
    view = LogWatch("a").view(job, 0)
    assert (view.failure.cause, view.failure.suspects, "private" in repr(view)) == ("application_error", (1,), False)


@settings(max_examples=60)
@given(st.data())
def test_whole_nodes_logs_in_any_order_name_the_culprit_or_nobody(data):
    per_node, nodes = data.draw(st.sampled_from([4, 8])), data.draw(st.integers(1, 4))
    culprit = data.draw(st.integers(0, per_node * nodes - 1))
    last_words = data.draw(st.sampled_from(["", raised(OOM, culprit), raised(BUG, culprit)]))
    log = read(world(per_node * nodes), "first.log")
    given_nodes = data.draw(st.lists(st.integers(0, nodes - 1), min_size=1, unique=True))
    for node in given_nodes:
        ranks = data.draw(st.permutations(range(node * per_node, (node + 1) * per_node)))
        victims = [rank for rank in ranks if rank != culprit]
        first = victims[0]
        end = failed(first % per_node, -6, stopped=[rank % per_node for rank in ranks if rank != first], rank=first)
        text = last_words * (culprit in ranks) + timeouts(*victims) + end
        read(text, f"node{node}.log", log)
    assert account_of_log(log, whole_job=True).verdict.suspects == (
        (culprit,) if culprit // per_node in given_nodes else ()
    )


def test_a_timeout_that_lost_its_prefixes_sits_beside_one_from_the_first_rank_of_a_group():
    bare = caught(0, elapsed=600099).removeprefix("[Rank 0] ")
    verdict = account_of_log(read(bare + timeout(0) + timeout(1, op="BROADCAST")), whole_job=True).verdict
    assert (verdict.cause, verdict.suspects) == (TIMEOUT, ())
