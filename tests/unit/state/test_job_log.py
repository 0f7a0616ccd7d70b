import pytest

from lab.log_lines import (
    GLOO_TIMEOUT,
    LAUNCH,
    OOM,
    as_cri,
    caught,
    failed,
    raised,
    read,
    steps,
    timeout,
    timeouts,
)
from nccl_exporter.events.logs import SeqNums
from nccl_exporter.limits import GROUPS_PER_RANK, RANKS_PER_JOB
from nccl_exporter.postmortem.account import account_of_log
from nccl_exporter.state.job_log import JobLog

POD = "/var/log/pods/ml_train-0_0c9a1f7e-1111-2222-3333-444455556666/main/"


def test_three_prints_count_once_and_the_group_comes_from_the_second():
    log = read(timeout(9, group="5(tp)", group_rank=1) + timeout(11, group="6(tp)", group_rank=1))
    assert log.timeout_counts() == {9: 1, 11: 1}
    assert [(known.rank, known.group) for known in log.timeouts()] == [(9, "5"), (11, "6")]
    assert [(known.rank, known.group, known.last_completed) for known in log.seqnums()] == [(9, "5", 99), (11, "6", 99)]


def test_a_copy_in_another_file_counts_once():
    text = timeout(1, time="10:00:00") + raised(GLOO_TIMEOUT, 2)
    log = read(as_cri(text), "0.log", at=100)
    assert read(text, "stderr.log", log, at=102).timeout_counts() == {1: 1, 2: 1}


@pytest.mark.parametrize("between", [steps(1, 3), LAUNCH + "\n", failed(1, -6)])
def test_the_same_timeout_after_a_restart_counts_again(between):
    assert read(timeouts(0, 1) + between + timeouts(0, 1)).timeout_counts() == {0: 2, 1: 2}


def test_the_same_timeout_at_a_later_time_counts_again():
    assert read(timeouts(0, 1, time="10:00:00") + timeouts(0, 1, time="10:20:00")).timeout_counts() == {0: 2, 1: 2}


def test_the_same_timeout_in_a_restarted_container_counts_again():
    assert read(timeout(1), POD + "1.log", read(timeout(1), POD + "0.log")).timeout_counts() == {1: 2}


def test_the_launchers_table_quotes_a_timeout_and_adds_none():
    table = f"  rank      : 1 (local_rank: 1)\n  exitcode  : 1 (pid: 501)\n  traceback : {raised(GLOO_TIMEOUT)}"
    assert read(raised(GLOO_TIMEOUT, 1) + failed(1, 1) + table).timeout_counts() == {1: 1}


@pytest.mark.parametrize(("text", "rank"), [(caught(3), 3), ("[PG ID 2 PG GUID 7(tp) Rank 3] " + caught(3), None)])
def test_a_bare_rank_is_global_unless_its_group_is_a_subgroup(text, rank):
    assert read(text).timeout_counts() == {rank: 1}


def test_exit_codes_are_by_global_rank():
    assert read(failed(1, -9, rank=9)).exit_codes() == {9: -9}
    assert read(failed(1, -9)).exit_codes() == {}
    assert read(f"[default0]:[rank8]: {OOM}\n" + failed(1, -9)).exit_codes() == {9: -9}


@pytest.mark.parametrize(
    ("text", "expected"),
    [(raised("KeyError: 'user'"), False), ("Step 3/9 : RUN make", False), ("Killed", False), (steps(1, 1), True), (LAUNCH, True), (timeout(0), True)],
)  # fmt: skip
def test_is_training(text, expected):
    assert read(text).is_training is expected


def test_times_are_those_that_the_daemon_gives():
    log = read(timeout(0), at=10)
    read("Received 15 death signal, shutting down workers", log=log, at=20)
    assert (log.last_timeout_at, log.last_failure_at, log.terminated_at) == (10, 20, 20)


def test_an_evaluation_bar_is_not_the_last_step():
    bars = (f"\r 1%| | {done} [00:01<00:09, 1.00it/s]" for done in ("500/900", "1/20", "20/20"))
    assert read("".join(bars)).last_step == 500


def test_yesterdays_error_in_another_file_is_not_todays_cause():
    log = read(raised(OOM, 1), "a.log", at=1000)
    assert (
        account_of_log(read(timeout(0), "b.log", log, at=90_000), whole_job=False).verdict.cause == "collective_timeout"
    )


def test_only_the_last_attempt_counts():
    log = read(raised(OOM, 1), "run/attempt_0/1/stderr.log")
    assert (
        account_of_log(read(timeout(0), "run/attempt_1/0/stderr.log", log), whole_job=True).verdict.cause
        == "collective_timeout"
    )


@pytest.mark.parametrize(("later", "failed"), [(5, True), (60, False)])
def test_steps_in_another_file_show_that_an_error_was_survived(later, failed):
    log = read(raised(OOM), "stderr.log", at=1000)
    assert (
        account_of_log(read(steps(1, 2), "stdout.log", log, at=1000 + later), whole_job=False).verdict.failed is failed
    )


def test_a_flood_is_counted_in_full_and_kept_in_part():
    log = read("".join(caught(1, seq) for seq in range(1000)))
    assert (log.timeout_counts(), len(list(log.timeouts())), log.dropped) == ({1: 1000}, 256, 0)


def test_past_a_cap_events_are_counted_as_dropped():
    log = JobLog()
    for group in range(GROUPS_PER_RANK + 2):
        log.add(SeqNums(rank=0, group=str(group), last_enqueued=1), "job.log")
    log.add(SeqNums(rank=RANKS_PER_JOB, last_enqueued=1), "job.log")
    assert (len(list(log.seqnums())), log.dropped) == (GROUPS_PER_RANK, 3)
