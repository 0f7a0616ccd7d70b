"""One tenant's size costs that tenant its detail, and nobody a count or a page."""

import pytest
from msgspec.structs import replace

from lab import log_lines
from nccl_exporter import limits
from nccl_exporter.events.files import LogRead
from tests.support.ranks import Node

ONE_RANKS_LINES = log_lines.scan(log_lines.timeout(3))


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(limits, "LOG_DETAILS", 3000)
    monkeypatch.setattr(limits, "OPTIONAL_SERIES", 1000)


def write(node, path, events):
    node.apply(LogRead(path, (1, hash(path)), tuple(events)))
    node.tick()


def timeouts(ranks, lines=ONE_RANKS_LINES, **changes):
    return [
        replace(line, rank=None if line.rank is None else rank, group_rank=rank, **changes)
        for rank in ranks
        for line in lines
    ]


def counted(node, job):
    return sum(each.value for each in node.scrape().select("nccl_watchdog_timeouts_total", training_job=job))


def test_many_large_logs_keep_their_counts_within_one_budget_and_a_small_one_keeps_all():
    node = Node()
    write(node, "/small", log_lines.scan(log_lines.raised("ValueError: x", 2) + log_lines.timeouts(0, 1, 3)))
    for first in range(0, 2000, 400):
        for path in "/a", "/b", "/c", "/d":
            write(node, path, timeouts(range(first, first + 400)))
            assert sum(job.log.size for job in node.state.jobs.values()) <= 3000
    metrics = node.scrape()
    assert [counted(node, path) for path in ("/a", "/b", "/c", "/d", "/small")] == [2000] * 4 + [3]
    assert len(metrics.samples) < 1100
    assert len(metrics.select("nccl_last_failure_timestamp_seconds")) == 5
    assert metrics.by("rank", "nccl_failure_suspect_info") == {"2": 1}
    assert len(metrics.select("nccl_last_completed_seqnum", training_job="/small")) == 3


def test_a_timeout_that_was_cut_is_not_counted_again_when_it_is_reprinted_and_a_new_one_is():
    node, (first, _, *reprints) = Node(), ONE_RANKS_LINES
    write(node, "/a", timeouts(range(2000), [first]))
    write(node, "/a", timeouts(range(2000), [first, *reprints]))
    assert counted(node, "/a") == 2000
    write(node, "/a", timeouts(range(2000), [first], seq=900))
    assert counted(node, "/a") == 4000
    assert "memory_budget" in {each.reason for each in node.state.take_refusals()}


def test_a_log_that_lost_its_first_errors_names_nobody():
    def suspects(victims):
        node = Node()
        write(node, "/a", timeouts(range(victims)))
        write(
            node,
            "/a",
            log_lines.scan(log_lines.raised("RuntimeError: CUDA error: uncorrectable ECC error encountered", 5000)),
        )
        node.tick(5)
        return node.job.log.failure.suspects

    assert (suspects(20), suspects(2000)) == ((5000,), ())


def test_the_job_with_most_groups_loses_their_series_and_keeps_its_verdict():
    node = Node()
    node.launch(2, job="small")
    waiter, culprit, *others = ranks = node.launch(8, job="wide")
    for rank in ranks:
        rank.groups |= {str(group): (1, 1) for group in range(1, 100)}
    node.tick()
    assert [each.reason for each in node.errors] == ["series_budget"]
    node.tick(4)
    for rank in (waiter, *others):
        rank.wait()
    culprit.pause()
    node.tick(12)
    metrics = node.scrape()
    assert metrics.by("training_job", "nccl_last_completed_seqnum").keys() == {"small"}
    assert metrics.by("rank", "nccl_stall_suspect_info") == {"1": 1}
    assert metrics.value("nccl_halted_seqnum", group="0", rank="1") < metrics.value("nccl_awaited_seqnum", group="0")


def test_a_job_that_finds_no_room_is_counted_for_as_long_as_it_is_unseen_and_then_comes_in(monkeypatch):
    monkeypatch.setattr(limits, "JOBS", 2)
    node = Node()
    [first], _, _ = (node.launch(1, job=name) for name in "abc")
    for _ in range(3):
        node.tick()
        assert {each.reason for each in node.state.take_refusals()} == {"too_many_jobs"}
    first.exit()
    node.tick()
    assert [job.key.name for job in node.snapshot.jobs] == ["b", "c"]
    assert {each.reason for each in node.state.take_refusals()} == {"old_job"}
