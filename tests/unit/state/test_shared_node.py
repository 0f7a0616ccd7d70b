"""A node that many tenants share: whose name, whose word, and whose cost."""

import json

import pytest
from msgspec.structs import replace

from lab import log_lines
from nccl_exporter import limits
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.logs import Exit, Progress, Timeout
from nccl_exporter.events.schedulers import Pod, PodsScanned, PodsSeen, SlurmJob, SlurmJobsSeen
from nccl_exporter.live import log_watch
from tests.support.kubernetes_api import uid
from tests.support.ranks import Node

POD_LOG = f"/var/log/pods/team_p_{uid(1)}/main/0.log"
UNNAMED = {"NCCL_EXPORTER_JOB": "", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
MESSAGE = log_lines.timeout(3)
FIRST_LINE = MESSAGE.partition("\n")[0]
GLOO = log_lines.raised(log_lines.GLOO_TIMEOUT, 3)


def read(text, path=POD_LOG, **options):
    return LogRead(path, (1, hash(path)), tuple(log_lines.scan(text)), **options)


@pytest.mark.parametrize(
    "ids",
    [({"slurm_id": "42"}, {"slurm_id": "43"}), ({"env": {"SLURM_JOB_ID": "42"}}, {"env": {"SLURM_JOB_ID": "43"}})],
)
def test_slurm_jobs_inside_one_pod_have_their_own_names_and_take_no_account_and_not_its_log(ids):
    node = Node()
    node.apply(PodsSeen((Pod(uid(1), "team", "p", "statefulset/worker"),)))
    node.apply(SlurmJobsSeen((SlurmJob("42", "7", "physics", terminating=True),)))
    for own in ids:
        node.launch(2, pod_uid=uid(1), slurm_id=own.get("slurm_id"), env=UNNAMED | own.get("env", {}))
    node.tick(2)
    node.apply(read(MESSAGE))
    node.tick()
    found = {job.key: ({rank.state for rank in job.ranks}, bool(job.log.timeouts)) for job in node.snapshot.jobs}
    assert found == {
        ("team", "slurm-42"): ({"running"}, False),
        ("team", "slurm-43"): ({"running"}, False),
        ("team", "statefulset/worker"): (set(), True),
    }


@pytest.mark.parametrize("other", [{"count": 2}, {"count": 1, "first": 5, "world": 8}])
def test_two_live_worlds_under_one_name_name_nobody_and_say_so(other):
    node = Node()
    _, second = node.launch(2)
    node.launch(**other)
    node.tick(5)
    for rank in node.ranks:
        rank.wait()
    node.ranks[-1].pending, second.pending = (), ()
    node.ranks[-1].pause(), second.pause()
    node.tick(20)
    assert (node.job.verdict.suspects, node.scrape().value("nccl_job_mixed_worlds_info")) == ((), 1)


def test_ranks_that_stopped_before_the_next_launch_are_no_second_world():
    node = Node()
    old = node.launch(2)
    node.tick(5)
    for rank in old:
        rank.wait()
    node.tick(20)
    node.launch(2)
    node.tick(5)
    assert not node.job.evidence.mixes_worlds


def is_taken_for_a_quotation(text, *scans, pod=None, **options):
    node = Node()
    node.apply(PodsSeen((pod or Pod(uid(1), "team", "p"),)))
    for in_sight, may_train in scans:
        node.apply(PodsScanned(frozenset(map(uid, in_sight)), frozenset(map(uid, may_train))))
        node.tick(5)
    node.apply(read(text, **options))
    node.tick()
    metrics = node.scrape()
    assert sum(sample.value for sample in metrics.select("nccl_watchdog_timeouts_total")) == 1
    return metrics.value("nccl_quoted_timeouts_info") == 1


def test_a_timeout_is_a_quotation_where_the_pod_was_watched_and_held_no_rank():
    assert is_taken_for_a_quotation(MESSAGE, ([1], []))
    assert is_taken_for_a_quotation(MESSAGE, ([2, 3], [2]))
    assert not is_taken_for_a_quotation(MESSAGE)
    assert not is_taken_for_a_quotation(MESSAGE, ([2], []))
    assert not is_taken_for_a_quotation(MESSAGE, ([1, 2], [1]), ([2, 3], []))
    assert not is_taken_for_a_quotation(MESSAGE, ([1], []), pod=Pod(uid(1), "team", "p", is_sandboxed=True))
    assert not is_taken_for_a_quotation(MESSAGE, ([1], []), replayed_until=1.8e9)


@pytest.mark.parametrize(
    ("text", "is_quoted"),
    [
        (json.dumps({"stream": "stderr", "message": MESSAGE}), True),
        (json.dumps({"message": GLOO}), True),
        (f'time=2026-05-20T10:00:00Z level=info msg="{FIRST_LINE}"', True),
        (f"INFO Received request 7: prompt: 'Why does it say {FIRST_LINE}', params: default", True),
        (MESSAGE, False),
        (GLOO, False),
        (f"[pod/trainer-0/main] 3: {FIRST_LINE}", False),
        (f"terminate called after throwing an instance of 'c10::DistBackendError'  what():  {FIRST_LINE}", False),
        (json.dumps({"level": "error", "message": log_lines.GLOO_TIMEOUT}), False),
    ],
)
def test_where_it_was_not_watched_the_line_decides(text, is_quoted):
    assert is_taken_for_a_quotation(text + "\n") == is_quoted


def test_a_failure_is_marked_as_replayed_until_a_new_timeout_comes():
    node = Node()
    node.apply(read(MESSAGE, "/job.out", replayed_until=node.now.wall - 30))
    node.apply(read(log_lines.failed(3, -6), "/job.out"))
    node.tick()
    assert node.scrape().value("nccl_replayed_failure_timestamp_seconds") == node.now.wall - 31
    node.apply(read(log_lines.timeout(3, 900), "/job.out"))
    node.tick()
    assert node.scrape().value("nccl_replayed_failure_timestamp_seconds") is None


def test_an_undated_timeout_is_no_younger_than_what_follows_it():
    node = Node()
    now, undated = node.now.wall, Timeout(rank=1, group_rank=1, seq=7)
    node.apply(LogRead("/a", (1, 1), (undated,), replayed_until=now, is_written_since=True))
    node.apply(LogRead("/b", (1, 2), (undated, Exit(code=1, time=now - 9000)), replayed_until=now))
    node.tick()
    assert node.scrape().by("training_job", "nccl_last_timeout_timestamp_seconds") == {"/b": now - 9000}


@pytest.mark.parametrize("fresh_comes_first", [True, False])
def test_old_logs_do_not_push_a_fresh_job_out(fresh_comes_first):
    node = Node()
    old = [read(MESSAGE, f"/{n}.out", replayed_until=node.now.wall - 30 * 86400) for n in range(600)]
    fresh = read(MESSAGE, "/fresh.out", replayed_until=node.now.wall - 5)
    node.apply(*([fresh, *old] if fresh_comes_first else [*old, fresh]))
    node.tick()
    assert "/fresh.out" in [job.key.name for job in node.snapshot.jobs]


def test_a_huge_log_has_every_timeout_counted_in_few_series_and_a_step_does_not_judge_it_again(monkeypatch):
    judged = []
    judge = log_watch.account_of_log
    monkeypatch.setattr(log_watch, "account_of_log", lambda *log, **how: judged.append(1) or judge(*log, **how))
    node, ranks = Node(), 5000
    timeout, counters, *_ = log_lines.scan(MESSAGE)
    events = [replace(event, rank=rank, group_rank=rank) for rank in range(ranks) for event in (timeout, counters)]
    node.apply(LogRead("/job.out", (1, 1), tuple(events)))
    node.tick()
    for step in range(40):
        node.apply(LogRead("/job.out", (1, 1), (Progress(step=step),)))
        node.tick()
    metrics = node.scrape()
    assert sum(sample.value for sample in metrics.select("nccl_watchdog_timeouts_total")) == ranks
    assert len(metrics.samples) < 4.1 * limits.LISTED_RANKS
    assert (len(judged), metrics.value("nccl_training_step")) == (2, 39)
