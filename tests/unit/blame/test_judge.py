"""Each rule, on evidence written out by hand."""

import pytest
from msgspec.structs import replace

from nccl_exporter.blame import Exit, JobEvidence, RankEvidence, Reason, Sign, judge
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
    assert (found.reason, found.suspects) == (Reason.MISMATCH, tuple(range(odd)) * is_named)
    assert sorted(side.count for side in found.sides) == [odd, most]


def test_what_is_not_known_of_a_call_is_no_mismatch_and_hides_none():
    alike = [waiting(0, "a", elements=4, dtype="Half", a=9), waiting(1, "a", elements=4, a=9), waiting(2, "a", a=9)]
    assert verdict(*alike, waiting(3, "a", op="", a=9)).reason is Reason.NONE
    more = [waiting(rank, "a", elements=4, dtype="Half" if rank < 7 else "BFloat16", a=9) for rank in range(3, 8)]
    assert named(*alike, *more) == (7,)


def test_a_long_cycle_is_found_and_a_chain_is_not_one():
    ring = [waiting(rank, f"g{rank}", **{f"g{rank}": 1, f"g{(rank + 1) % 3000}": 1}) for rank in range(3000)]
    found = verdict(*ring)
    assert (found.reason, found.suspects, found.involved) == (Reason.CYCLE, (), tuple(range(3000)))
    assert verdict(*ring[1:]).reason is Reason.NONE
