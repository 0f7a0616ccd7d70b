"""A GPU that hung or failed, and dumps that are left over. Some dumps hold only what is unfinished, as Megatron's do."""

import pickle

import pytest

from lab.dumps import citations_of, document, dump, entry, verdict_on
from lab.log_lines import read, timeout
from nccl_exporter.parsers.recorder import parse_dump
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.state.job_log import JobLog

SIZE = 8
NOW = 1.8e9


def unfinished_only(rank, completed, enqueued, *, title="nccl:_all_gather_base", time=NOW, world=SIZE, steps=163):
    """It is in the world and in a pair, whose index differs from its name."""
    pair = str(35 + rank // 2)
    entries = [
        entry(seq, False, group=pair, index=5, title=title, time=time, timeout_ms=180_000)
        for seq in range(completed + 1, enqueued + 1)
    ]
    fields = document(*entries, members={"0": list(range(world)), pair: [rank - rank % 2, rank - rank % 2 + 1]})
    names = ("last_enqueued_collective", "last_completed_collective")
    fields["pg_status"] = {"0": dict.fromkeys(names, steps), "5": dict(zip(names, (enqueued, completed), strict=True))}
    return parse_dump(pickle.dumps(fields, 2), f"_dump_{rank}")


def analysed(*odd):
    dumps = {rank: unfinished_only(rank, 500, 508) for rank in range(SIZE)} | {each.rank: each for each in odd}
    found = analyse(JobLog(), list(dumps.values()))
    return found.verdict.suspects, [note.partition(":")[0] for note in found.notes]


def test_ranks_that_hold_what_their_peers_completed_are_named():
    assert analysed(unfinished_only(2, 488, 500), unfinished_only(6, 488, 508)) == ((2, 6), [])


@pytest.mark.parametrize(
    "rank",
    [
        unfinished_only(2, 499, 508),
        unfinished_only(2, 488, 508, title="nccl:broadcast"),
        unfinished_only(2, 488, 508, time=NOW - 100),
    ],
    ids=["one apart", "not synchronising", "seen earlier"],
)
def test_these_are_not_left_behind(rank):
    assert analysed(rank) == ((), [])


def test_views_of_a_healthy_job_from_different_moments_leave_nobody_behind():
    assert analysed(*(unfinished_only(rank, 495, 508) for rank in (0, 2, 4)))[0] == ()


@pytest.mark.parametrize(
    "leftover",
    [
        unfinished_only(4, 900, 900, steps=168),
        unfinished_only(4, 900, 900),
        unfinished_only(4, 300, 300),
        unfinished_only(4, 500, 500, steps=100),
        unfinished_only(4, 500, 500, world=16),
        unfinished_only(4, 488, 508, time=NOW - 400),
        unfinished_only(4, 900, 904, time=NOW - 100),
    ],
)
def test_a_dump_of_another_attempt_is_set_aside_with_a_note_and_the_others_still_count(leftover):
    assert analysed(unfinished_only(2, 488, 500), leftover) == ((2,), ["_dump_4"])


def test_an_idle_rank_whose_counters_fit_is_named():
    assert analysed(unfinished_only(4, 500, 500)) == ((4,), [])


def test_an_attempt_that_stopped_at_the_same_number_is_told_by_its_times():
    waiters = [dump(rank, entry(9), entry(10, False, timeout_ms=600_000)) for rank in range(3)]
    assert verdict_on([*waiters, dump(3, entry(9, time=NOW - 500))]).suspects == (3,)
    assert verdict_on([*waiters, dump(3, entry(9, time=NOW - 900))]).suspects == ()


def test_timed_dumps_name_the_gpu_that_started_nothing():
    def dumps(timed):
        states = ["started" if timed and rank != 2 else "scheduled" for rank in range(4)]
        return [dump(rank, entry(10, False, state=state), timed=timed) for rank, state in enumerate(states)]

    assert (verdict_on(dumps(True)).suspects, verdict_on(dumps(False)).suspects) == ((2,), ())


@pytest.mark.parametrize(
    ("started", "suspects"),
    [
        ((100, 100, 99, 100), (2,)),
        ((100, 99, 99, 100), ()),
        ((100,) * 4, ()),
        ((-1,) * 4, ()),
        ((100, -1, 99, 100), ()),
    ],
)
def test_a_log_names_the_one_gpu_whose_last_started_work_is_behind(started, suspects):
    text = "".join(
        timeout(rank).replace(", last completed", f", last started work: {seq} (ALLREDUCE), last completed")
        for rank, seq in enumerate(started)
    )
    assert verdict_on([], read(text)).suspects == suspects


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("with error 12, opcode 0, len 0, vendor err 129 (Recv)", "with 192.0.2.7 failed with status 12"),
        ("with status=12 opcode=129 len=0 vendor err 129 (Recv) hca mlx5_3", "with 192.0.2.7 on mlx5_3 failed"),
        (
            "with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129  hca mlx5_3",
            "on mlx5_3 failed with status 12",
        ),
    ],
)
def test_a_failed_transfer_shows_its_peer_and_adapter_and_names_nobody(rest, words):
    line = f"[rank3]: n1:4:5 [0] net_ib.cc:9 NCCL WARN NET/IB: Got completion from peer 192.0.2.7<40211> {rest}\n"
    verdict = verdict_on([], read(line))
    assert (verdict.cause, verdict.suspects) == ("network_error", ())
    assert words in citations_of([], read(line))[0].text
