from hypothesis import given, settings
from hypothesis import strategies as st

from lab.dumps import citations_of, dump, entry, verdict_on
from lab.log_lines import read, timeout, timeouts
from nccl_exporter.events.logs import Cause
from nccl_exporter.postmortem.dump_evidence import Dumps

TIMEOUT, MISMATCH = Cause.COLLECTIVE_TIMEOUT, Cause.COLLECTIVE_MISMATCH
WORLD = {"0": [0, 1, 2, 3]}


def verdict(*dumps):
    findings = verdict_on(dumps)
    return findings.cause, findings.suspects


def waiting(*ranks, **options):
    return [dump(rank, entry(9, **options), entry(10, False, **options), members=WORLD) for rank in ranks]


def test_the_rank_that_waits_in_nothing_is_named():
    dumps = [*waiting(0, 1, 3), dump(2, entry(9))]
    findings = verdict_on(dumps)
    assert (findings.cause, findings.suspects) == (TIMEOUT, (2,))
    assert [(s.rank, s.group, s.last_enqueued, s.last_completed) for s in Dumps(dumps).seqnums()[1:3]] == [
        (1, "0", 10, 9),
        (2, "0", 9, 9),
    ]
    assert tuple((each.file, each.text) for each in citations_of(dumps)) == (
        ("trace_rank_2", "rank 2 is in no collective, and never started the awaited one"),
        ("trace_rank_0", "ranks 0-1,3 wait in all_reduce (256 Float), number 10 of group 0 (ranks 0-3)"),
    )


def test_healthy_dumps_are_no_failure_even_from_different_moments():
    assert verdict() == (Cause.NONE, ())
    assert verdict(dump(0, entry(9)), dump(1, entry(9))) == (Cause.NONE, ())
    assert verdict(*waiting(0), dump(1, entry(9)), dump(2, entry(40))) == (Cause.NONE, ())


def test_a_missing_dump_is_pointed_out_but_not_blamed():
    findings = verdict_on(waiting(0, 1, 3))
    assert (findings.cause, findings.suspects) == (TIMEOUT, ())
    assert "no dump from this run for rank 2" in citations_of(waiting(0, 1, 3))[-1].text


def test_a_stale_or_empty_dump_is_not_blamed():
    for stale in (
        dump(2, entry(4)),
        dump(2, entry(9, time=1.7e9)),
        dump(2, entry(99, time=1.7e9)),
        dump(2, members=WORLD),
    ):
        assert verdict(*waiting(0, 1, 3), stale) == (TIMEOUT, ())


def test_the_newest_dump_of_a_rank_counts():
    assert verdict(*waiting(0, 1, 3), dump(1, entry(9, time=1.8e9 - 1)), dump(2, entry(9))) == (TIMEOUT, (2,))


def test_split_groups_that_share_a_name_are_told_apart():
    left = [dump(rank, entry(50, False, group="s"), members={"s": [0, 1]}) for rank in (0, 1)]
    right = [dump(rank, entry(20, group="s"), members={"s": [2, 3]}) for rank in (2, 3)]
    assert verdict(*left, *right) == (TIMEOUT, ())


def test_a_member_that_never_used_the_group_is_named():
    members = {**WORLD, "1": [0, 1]}
    assert verdict(
        dump(0, entry(9), entry(1, False, group="1"), members=members), dump(1, entry(9), members=members)
    ) == (TIMEOUT, (1,))


def test_status_only_dumps():
    def judge(*statuses):
        return verdict(*(dump(rank, status=status) for rank, status in enumerate(statuses)))

    assert judge([(10, 9), (10, 10)], [(10, 9), (10, 10)], [(9, 9), (9, 9)], [(9, 9), (10, 9)]) == (TIMEOUT, (2,))
    assert judge([("12", "11")], [("12", "11")], [("9", "9")], [("10", "9")]) == (TIMEOUT, (2,))
    assert judge([(12, 11)], [(9, 9)], [(9, 9)], [(10, 9)]) == (TIMEOUT, ())
    # On gloo, rank 3 may be receiving from rank 2.
    assert judge([(12, 11)], [(12, 11)], [(11, 11)], [(11, 11)]) == (TIMEOUT, ())
    # Index 1 is a different group in each process.
    assert judge([(9, 9), (50, 49)], [(9, 9), (20, 20)]) == (TIMEOUT, ())
    assert judge([(9, 9)], [(9, 9), (-1, -1)]) == (Cause.NONE, ())


def test_counters_alone_make_no_mismatch():
    assert verdict(*waiting(0, 1, 2), dump(3, status=[(10, 9)])) == (TIMEOUT, ())


def test_a_receive_leads_to_its_peer_by_global_rank():
    members = {"pp": [1, 3]}
    receiver = dump(3, entry(9), entry(0, False, group="pp", title="nccl:recv 1<-0", p2p=5), members=members)
    assert verdict(receiver, dump(1, entry(9), members=members), dump(0, entry(9))) == (TIMEOUT, (1,))


def test_parts_of_a_finished_batch_are_not_waits():
    batch = [entry(9, False, title="nccl:send 2->3", p2p=1), entry(9, False, title="nccl:recv 2<-1", p2p=1)]
    assert verdict(*waiting(0, 1, 3), dump(2, entry(9), *batch, entry(9, title="nccl:coalesced", p2p=1))) == (
        TIMEOUT,
        (2,),
    )
    assert verdict(*waiting(0, 1, 3), dump(2, entry(9), *batch, entry(9, False, title="nccl:coalesced", p2p=1))) == (
        TIMEOUT,
        (),
    )


def test_a_gloo_rank_that_may_be_receiving_is_not_named():
    pipeline = [dump(rank, entry(9, title="gloo:all_reduce", op_id=18)) for rank in (2, 3)]
    assert verdict(*waiting(0, 1, title="gloo:all_reduce"), *pipeline) == (TIMEOUT, ())
    assert verdict(*waiting(0, 1, 3, title="gloo:all_reduce"), pipeline[0]) == (TIMEOUT, (2,))


def test_gloos_nameless_group_shows_that_the_last_ranks_dump_is_missing():
    gloo = {"": [0, 1, 2]}
    dumps = [dump(0, status=[(10, 9)], members=gloo), dump(1, status=[(9, 9)], members=gloo)]
    assert verdict(*dumps) == (TIMEOUT, ())


def test_a_mismatch_names_only_a_clear_minority():
    assert verdict(*waiting(0, 1, 3), *waiting(2, size=7)) == (MISMATCH, (2,))
    assert verdict(*waiting(0, 1, 3), *waiting(2, title="nccl:broadcast")) == (MISMATCH, (2,))
    assert verdict(*waiting(0, 1), *waiting(2, 3, size=7)) == (MISMATCH, ())
    assert verdict(*waiting(0, 1), *waiting(2, size=7)) == (MISMATCH, ())
    assert verdict(*waiting(0, 1, 3, title="nccl:all_to_all"), *waiting(2, title="nccl:all_to_all", size=7)) == (
        TIMEOUT,
        (),
    )


def test_a_cycle_names_nobody():
    first = dump(0, entry(4, group="1"), entry(10, False))
    second = dump(1, entry(9), entry(5, False, group="1"))
    assert verdict(first, second) == (MISMATCH, ())
    assert citations_of([first, second])[0].text == "ranks wait for each other in a cycle: ranks 0-1"


@settings(max_examples=150)
@given(
    st.integers(0, 5),
    st.integers(3, 11),
    st.sets(st.integers(0, 5)),
    st.sampled_from(["nccl", "gloo"]),
    st.integers(0, 4),
)
def test_in_a_mesh_only_the_stopped_rank_is_ever_named(culprit, stop, lost, backend, run_ahead):
    def program(rank):
        pair, column = [rank // 2 * 2, rank // 2 * 2 + 1], list(range(rank % 2, 6, 2))
        return [(f"tp{rank // 2}", pair), (f"dp{rank % 2}", column), ("0", list(range(6)))] * 8

    reached = {rank: stop if rank == culprit else 23 for rank in range(6)}  # the index of the first unfinished call
    for step in range(stop, 23):
        for rank in range(6):
            if reached[rank] > step and any(reached[peer] < step or peer == culprit for peer in program(rank)[step][1]):
                reached[rank] = step
    dumps = []
    for rank in set(range(6)) - lost:
        calls = program(rank)[: reached[rank] + (0 if rank == culprit else 1 + run_ahead)]
        entries = [
            entry(step // 3 + 1, step < reached[rank], group=name, index=(step + 1) % 3, title=f"{backend}:all_reduce")
            for step, (name, _) in enumerate(calls)
        ]
        dumps.append(dump(rank, *entries, members=dict(calls) if backend == "nccl" else None))
    cause, suspects = verdict(*dumps)
    assert cause != MISMATCH
    assert suspects == (culprit,) or (lost and not suspects)


def test_four_against_two_is_named_from_dumps_and_from_logs_alike():
    world = {"0": list(range(6))}
    dumps = [
        dump(rank, entry(100, False, title=f"nccl:{'broadcast' if rank > 3 else 'all_reduce'}"), members=world)
        for rank in range(6)
    ]
    log = read(timeouts(0, 1, 2, 3) + timeouts(4, 5, op="BROADCAST"))
    assert verdict_on(dumps).suspects == verdict_on((), log).suspects == (4, 5)


def test_a_few_dumps_beside_a_log_do_not_lose_its_answer():
    log = read(timeouts(0, 1, 2, 3, 4, 6, 7, numel=256) + timeout(5, op="BROADCAST", numel=256))
    dumps = [
        dump(rank, entry(100, False, title=f"nccl:{op}"), members={"0": list(range(8))})
        for rank, op in ((0, "all_reduce"), (1, "all_reduce"), (5, "broadcast"))
    ]
    assert (verdict_on(dumps).suspects, verdict_on((), log).suspects) == ((), (5,))
    assert (verdict_on(dumps, log).cause, verdict_on(dumps, log).suspects) == (MISMATCH, (5,))


def test_a_first_collective_that_the_host_is_inside_is_a_wait_though_it_reads_as_completed():
    members = {**WORLD, "1": [0, 1]}
    inside = entry(1, False, group="1", state="completed")
    connecting = dump(0, entry(9), inside, members=members, status=[(9, 9), (-1, -1)])
    assert verdict(connecting, dump(1, entry(9), members=members), *waiting(2, 3)) == (TIMEOUT, (1,))


def test_an_operation_that_timed_out_is_retired_but_not_finished():
    gave_up = dump(0, entry(9), entry(10, state="started"), members=WORLD)
    assert verdict(gave_up, *waiting(1, 3), dump(2, entry(9))) == (TIMEOUT, (2,))
