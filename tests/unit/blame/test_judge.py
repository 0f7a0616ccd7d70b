"""Each rule, on evidence written out by hand."""

import pytest
from msgspec.structs import replace

from nccl_exporter.blame import JobEvidence, Kind, RankEvidence, Sign, judge
from nccl_exporter.blame.calls import call_orders
from nccl_exporter.blame.evidence import Exit
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.positions import Position, Wait


def at(rank, *signs, **completed):
    positions = {group: Position(done, done) for group, done in completed.items()}
    return RankEvidence(rank=rank, signs=frozenset(signs), positions=positions)


def halted(rank, **completed):
    return at(rank, Sign.HALTED, **completed)


def waiting(rank, group, op="all_reduce", elements=None, dtype=None, **completed):
    wait = Wait(op=op, group=group, seq=completed[group] + 1, elements=elements, dtype=dtype)
    base = at(rank, Sign.WAITING, **completed)
    return replace(base, waits=(wait,), positions={**base.positions, group: Position(wait.seq, wait.seq - 1)})


def receiving(rank, *peers):
    return replace(at(rank, Sign.WAITING), waits=(Wait(op="recv", peers=peers),))


def verdict(*ranks, world=None, **more):
    size = world or len(ranks)
    return judge(JobEvidence(ranks=ranks, world_size=size, group_sizes={"a": size}, **more))


def named(*ranks, **more):
    return verdict(*ranks, **more).suspects


def test_a_rank_that_lags_because_it_waits_elsewhere_is_not_the_root():
    assert named(waiting(0, "all", all=9), halted(2, all=9, pair=9), waiting(3, "pair", all=9, pair=9)) == (2,)


def test_a_halted_rank_that_nobody_waits_for_is_not_named():
    assert named(waiting(0, "a", a=9), halted(1, a=10), halted(2, b=0)) == ()


def test_a_lagging_rank_that_is_not_known_to_be_halted_or_is_excused_is_not_named():
    assert named(waiting(0, "a", a=9), at(1, a=9), at(2, Sign.HALTED, Sign.EXCUSED, a=9)) == ()


def test_a_halted_peer_is_the_root():
    assert named(receiving(0, 1), halted(1), halted(2)) == (1,)


def test_of_a_batchs_peers_one_is_named_only_when_every_other_rank_waits():
    assert named(receiving(0, 1, 2), halted(1), receiving(2, 0, 1)) == (1,)
    assert named(receiving(0, 1, 2), halted(1), receiving(2, 0, 1), world=4) == ()
    assert named(receiving(0, 1, 2), halted(1), halted(2), receiving(3, 1, 2)) == ()


def test_most_of_a_job_is_never_named():
    ranks = [waiting(0, "a", a=9), waiting(1, "a", a=9), *(halted(rank, a=9) for rank in (2, 3, 4))]
    assert (named(*ranks[:4]), named(*ranks)) == ((2, 3), ())
    failed = [at(rank, *[Sign.AT_FAULT] * (rank > 1)) for rank in range(5)]
    assert (named(*failed[:4], failure=Cause.CUDA_OOM), named(*failed, failure=Cause.CUDA_OOM)) == ((2, 3), ())


@pytest.mark.parametrize(
    ("exits", "world", "suspects"),
    [
        ([("a", 0, 1)], 4, (1,)),
        ([("a", 0, 1)], 8, ()),
        ([("a", 0, -9)], 8, (1,)),
        ([("a", 0, 0)], 8, (1,)),
        ([("a", 0, None)], 8, ()),
        ([("a", 0, 1), ("a", 0.1, -9)], 4, (1,)),
        ([("a", 0, 1), ("a", 0, 1)], 4, ()),
        ([("a", 0, 1), ("b", 3, -9)], 4, (1,)),
        ([("a", 0, 1), ("b", 1, 1)], 4, ()),
        ([("a", 0, 1), ("b", 1, -9)], 4, (2,)),
    ],
)
def test_only_the_first_exit_counts_and_in_doubt_only_one_that_no_peer_can_cause(exits, world, suspects):
    ended = [
        replace(halted(rank, a=9), node=node, exit=Exit(when, code)) for rank, (node, when, code) in enumerate(exits, 1)
    ]
    others = [waiting(rank, "a", a=9) for rank in (0, *range(len(ended) + 1, 4))]
    assert named(*ended, *others, world=world) == suspects


@pytest.mark.parametrize(
    ("most", "odd", "world", "is_named"),
    [(2, 1, 3, True), (4, 2, 6, True), (1, 1, 2, False), (5, 3, 8, False), (4, 1, 8, False), (5, 1, 8, True)],
)
def test_odd_calls_are_named_against_over_half_of_the_group_and_twice_their_number(most, odd, world, is_named):
    ranks = [waiting(rank, "a", elements=4 if rank < odd else 8, a=9) for rank in range(most + odd)]
    found = verdict(*ranks, world=world)
    assert (found.kind, found.suspects) == (Kind.MISMATCH, tuple(range(odd)) * is_named)
    assert sorted(side.count for side in found.sides) == [odd, most]


def test_what_is_not_known_of_a_call_is_no_mismatch_and_hides_none():
    alike = [waiting(0, "a", elements=4, dtype="Half", a=9), waiting(1, "a", elements=4, a=9), waiting(2, "a", a=9)]
    assert verdict(*alike, waiting(3, "a", op="", a=9)).kind is Kind.NONE
    more = [waiting(rank, "a", elements=4, dtype="Half" if rank < 7 else "BFloat16", a=9) for rank in range(3, 8)]
    assert named(*alike, *more) == (7,)


def test_a_long_cycle_is_found_and_a_chain_is_not_one():
    ring = [waiting(rank, f"g{rank}", **{f"g{rank}": 1, f"g{(rank + 1) % 3000}": 1}) for rank in range(3000)]
    found = verdict(*ring)
    assert (found.kind, found.suspects, tuple(sorted(rank for side in found.sides for rank in side.ranks))) == (
        Kind.CYCLE,
        (),
        tuple(range(3000)),
    )
    assert verdict(*ring[1:]).kind is Kind.NONE


def marked(rank, *signs, **more):
    return replace(rank, signs=rank.signs | set(signs), **more)


def test_each_side_of_a_tie_keeps_its_commonest_line():
    def calling(rank, elements, line):
        base = waiting(rank, "a", elements=elements, a=9)
        return replace(base, waits=(replace(base.waits[0], line=line),))

    found = verdict(*(calling(rank, 1 + rank // 3, line) for rank, line in enumerate(["x", "y", "y", "", "", "z"])))
    assert (found.suspects, [(side.ranks, side.call.line) for side in found.sides]) == (
        (),
        [((0, 1, 2), "y"), ((3, 4, 5), "z")],
    )


@pytest.mark.parametrize(
    ("second_order", "kind"), [((2, 1), Kind.CYCLE), ((1, 2), Kind.NONE), ((None, None), Kind.NONE)]
)
def test_hosts_that_ran_ahead_are_in_a_cycle_if_they_enqueued_in_opposite_orders(second_order, kind):
    def both(rank, orders):
        waits = [
            Wait(op="all_reduce", group=group, seq=5, order=order) for group, order in zip("ab", orders, strict=True)
        ]
        return replace(at(rank, Sign.WAITING, a=4, b=4), waits=tuple(waits))

    found = verdict(both(0, (1, 2)), both(1, second_order))
    assert (found.kind, found.suspects) == (kind, ())


def test_a_gpu_that_started_nothing_is_named_only_if_every_other_is_seen_to_have():
    started = [marked(waiting(rank, "a", a=9), Sign.STARTED) for rank in range(3)]
    unstarted = marked(waiting(3, "a", a=9), Sign.UNSTARTED)
    assert named(*started, unstarted) == (3,)
    assert named(*started, unstarted, world=5) == ()
    assert named(*started, unstarted, replace(unstarted, rank=4)) == ()
    assert named(*started, unstarted, waiting(4, "a", a=9)) == ()


def test_a_computing_rank_is_named_only_if_it_alone_does_not_wait_and_is_behind():
    others = [waiting(rank, "a", a=9) for rank in range(3)]
    assert named(*others, at(3, Sign.COMPUTING, a=9)) == (3,)
    assert named(*others, at(3, Sign.COMPUTING, a=10)) == ()
    assert named(*others, at(3, Sign.COMPUTING, a=9), world=5) == ()
    assert named(*others, at(3, Sign.COMPUTING, a=9), at(4, Sign.COMPUTING, a=9)) == ()


def test_a_lone_halted_rank_is_named_when_the_others_wait_unseen():
    unseen = [at(rank, Sign.WAITING, a=9) for rank in range(3)]
    spinning = [at(rank, Sign.COMPUTING, Sign.SPINNING, a=9) for rank in range(3)]
    culprit = halted(3, a=9)
    assert (named(*unseen, culprit), named(*spinning, culprit)) == ((3,), (3,))
    assert named(*unseen, culprit, world=5) == named(*unseen, culprit, halted(4, a=9)) == ()
    assert named(*unseen[:2], spinning[2], culprit) == named(spinning[0], halted(1, a=9)) == ()
    assert named(*(waiting(rank, "b", b=1) for rank in range(3)), culprit) == ()


def test_at_start_up_the_one_rank_that_has_not_come_is_named():
    connecting = [at(rank, Sign.CONNECTING) for rank in range(3)]
    assert named(*connecting, at(3, Sign.LATE)) == (3,)
    assert named(*connecting, at(3, Sign.LATE), at(4, Sign.LATE)) == named(*connecting, at(3, Sign.LATE), world=5) == ()
    assert named(*(waiting(rank, "b", b=9) for rank in range(3)), at(3, Sign.LATE)) == ()
    assert named(*connecting) == named(*connecting, at(3)) == ()


def test_an_unwatched_rank_is_left_behind_only_if_its_peers_completed_all_that_it_enqueued():
    def unwatched(completed, enqueued, *signs):
        return marked(waiting(3, "a", op="", a=completed), *signs, positions={"a": Position(enqueued, completed)})

    others = [waiting(rank, "a", a=9) for rank in range(3)]
    assert named(*others, unwatched(7, 9, Sign.UNWATCHED)) == (3,)
    assert named(*others, unwatched(7, 10, Sign.UNWATCHED)) == named(*others, unwatched(8, 9, Sign.UNWATCHED)) == ()
    assert named(*others, unwatched(7, 9)) == named(*others, unwatched(7, 9, Sign.UNWATCHED), world=5) == ()


def on_two_nodes(*, odd=None, world=4, watched_since=None, **breakdowns):
    """All wait since the time 1000, on the nodes a and b."""
    ranks = [
        replace(
            odd if odd and odd.rank == rank else waiting(rank, "a", a=9),
            node="aabb"[rank],
            quiet_since=1000,
            gpu_uuid=f"GPU-{rank}",
        )
        for rank in range(4)
    ]
    found = verdict(
        *ranks,
        world=world,
        watched_since=watched_since or {},
        breakdowns={node: (each,) for node, each in breakdowns.items()},
    )
    return found.broken_node, found.suspects


def test_hardware_names_the_one_node_that_broke_down_as_the_stall_began():
    port = Breakdown(device="mlx5_0 port 1", what="went down", at=1005)
    gpu = Breakdown(device="GPU 1", what="reported Xid 119", at=990, gpu_uuid="GPU-3")
    assert on_two_nodes(b=port) == on_two_nodes(b=replace(gpu, gpu_uuid="GPU-of-another-job")) == ("b", ())
    assert on_two_nodes(b=gpu) == on_two_nodes(b=gpu, odd=at(3, Sign.COMPUTING, a=9)) == ("b", (3,))
    assert on_two_nodes(a=replace(port, at=900), b=port) == ("b", ())
    for nothing in (
        on_two_nodes(b=replace(port, at=900)),
        on_two_nodes(b=replace(port, at=1100)),
        on_two_nodes(a=port, b=port),
        on_two_nodes(b=port, world=6),
        on_two_nodes(b=port, watched_since={"a": 1020}),
        on_two_nodes(b=port, odd=at(0, a=9)),
    ):
        assert nothing == ("", ())
    assert (
        on_two_nodes(b=port, odd=halted(0, a=9)) == on_two_nodes(b=port, odd=at(0, Sign.COMPUTING, a=9)) == ("", (0,))
    )


def test_many_calls_in_no_known_order_give_no_pairs():
    waits = tuple(Wait(op="all_reduce", group=str(group), seq=2) for group in range(100))
    rank = replace(at(0, Sign.WAITING, **{f"idle{group}": 1 for group in range(100)}), waits=waits)
    assert (list(call_orders(rank)), len(list(call_orders(replace(rank, waits=waits[:1]))))) == ([], 100)


@pytest.mark.parametrize(("other_rank", "other_world", "suspects"), [(1, 4, (2,)), (0, 4, ()), (1, 8, ())])
def test_nodes_that_repeat_a_rank_or_differ_on_the_worlds_size_are_not_compared(other_rank, other_world, suspects):
    ours = JobEvidence(ranks=(replace(waiting(0, "a", a=9), node="a"),), world_size=4)
    theirs = JobEvidence(
        ranks=tuple(replace(each, node="b") for each in (at(other_rank), halted(2, a=3))), world_size=other_world
    )
    assert judge(JobEvidence.join(ours, theirs)).suspects == suspects
