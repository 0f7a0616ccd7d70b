"""Cycles of waits in a job of 8 ranks, numbered as in Megatron: 4 * stage + 2 * replica + shard."""

import pytest

from nccl_exporter.blame import JobEvidence, Kind, RankEvidence, Sign, judge
from nccl_exporter.events.positions import Position, Wait
from nccl_exporter.outputs import words


def groups_of(rank):
    return "0", f"tp{rank // 2}", f"dp{rank & 5}"


def collective(group, order=None):
    return Wait(op="all_reduce", group=group, seq=10, order=order, line=f"{group}.py:1 in step")


def transfer(op, peer, order=None, one_way=True):
    return Wait(op=op, peers=(peer,), order=order, one_way=one_way, line="pipeline.py:2 in step")


def job_of(waits, world_size=8):
    """Every rank has completed nine collectives in each group, and its host is held up."""
    ranks = (
        RankEvidence(
            rank=rank,
            signs=frozenset({Sign.WAITING}),
            waits=tuple(own),
            positions={group: Position(9 + any(each.group == group for each in own), 9) for group in groups_of(rank)},
        )
        for rank, own in waits.items()
    )
    return JobEvidence(ranks=tuple(ranks), world_size=world_size)


def cycle_of(waits):
    verdict = judge(job_of(waits))
    assert verdict.suspects == ()
    return [(side.ranks, side.call.op) for side in verdict.sides] if verdict.kind is Kind.CYCLE else None


RANK_1_SKIPS = {
    0: [collective("tp0")],
    1: [transfer("recv", 5)],
    4: [transfer("recv", 0)],
    5: [collective("tp2")],
    **{rank: [collective(groups_of(rank)[2])] for rank in (2, 3, 6, 7)},
}
THROUGH_THE_PIPELINE = [((0,), "all_reduce"), ((1,), "recv"), ((5,), "all_reduce"), ((4,), "recv")]


def test_a_cycle_through_the_pipeline_leaves_out_those_behind_it():
    assert cycle_of(RANK_1_SKIPS) == THROUGH_THE_PIPELINE
    job = job_of(RANK_1_SKIPS)
    assert words.headline(judge(job), job).endswith("ranks 0-1,4-5 wait for each other in a cycle")
    assert "rank 1 waits for rank 5 in recv, at pipeline.py:2 in step" in words.describe_cycle(judge(job).sides)


def test_hosts_that_ran_ahead_give_the_same_cycle():
    later = {
        0: [transfer("send", 4, 2)],
        1: [collective("tp0", 2)],
        4: [collective("tp2", 2)],
        5: [transfer("send", 1, 2)],
    }
    firsts = {0: collective("tp0", 1), 1: transfer("recv", 5, 1), 4: transfer("recv", 0, 1), 5: collective("tp2", 1)}
    assert cycle_of({rank: [*later[rank], first] for rank, first in firsts.items()}) == THROUGH_THE_PIPELINE


def test_of_several_cycles_the_shortest_is_given():
    in_world = {rank: [collective("0")] for rank in (1, 3, 5, 7)}
    rest = {0: [transfer("recv", 4)], 2: [collective("dp0")], 4: [collective("tp2")], 6: [collective("dp4")]}
    assert cycle_of(in_world | rest) == [((4,), "all_reduce"), ((5,), "all_reduce")]


def test_a_cycle_may_be_of_any_length():
    ring = {rank: [transfer("recv", (rank + 1) % 500)] for rank in range(500)}
    assert [side.ranks for side in judge(job_of(ring, 500)).sides] == [(rank,) for rank in range(500)]


@pytest.mark.parametrize(
    ("waits", "is_cycle"),
    [
        ({0: [transfer("recv", 4)], 4: [transfer("recv", 0)]}, True),
        ({0: [transfer("send", 4)], 4: [transfer("recv", 0)]}, False),
        ({0: [transfer("send", 4, one_way=False)], 4: [transfer("send", 0, one_way=False)]}, False),
        (
            {0: [transfer("recv", 4, 1), transfer("send", 4, 2)], 4: [transfer("recv", 0, 1), transfer("send", 0, 2)]},
            False,
        ),
        ({**RANK_1_SKIPS, 1: [Wait(op="recv", peers=(5, 7))]}, False),
        ({rank: waits for rank, waits in RANK_1_SKIPS.items() if rank != 5}, False),
    ],
    ids=["two receives", "they meet", "two batches", "posted both ways", "several peers", "one out of sight"],
)
def test_only_waits_that_cannot_end_make_a_cycle(waits, is_cycle):
    assert bool(cycle_of(waits)) is is_cycle
