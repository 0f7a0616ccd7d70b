from nccl_exporter.verdict.waits import Finding, Position, Wait, follow_waits


def halted(rank, **completed):
    return Position(rank=rank, enqueued=completed, completed=completed, halted=True)


def waiting(rank, group, op="all_reduce", shape=None, **completed):
    wait = Wait(op=op, group=group, seq=completed[group] + 1, shape=shape)
    return Position(rank=rank, enqueued={**completed, group: wait.seq}, completed=completed, waits=(wait,))


def test_a_rank_that_lags_because_it_waits_elsewhere_is_not_the_root():
    positions = [waiting(0, "world", world=9), halted(2, world=9, pair=9), waiting(3, "pair", world=9, pair=9)]
    assert follow_waits(positions) == Finding(kind="root", suspects=(2,))


def test_a_halted_rank_that_nobody_waits_for_is_not_named():
    assert follow_waits([waiting(0, "a", a=9), halted(1, a=10), halted(2, b=0)]).kind == "none"


def test_a_lagging_rank_that_is_not_known_to_be_halted_is_not_named():
    unknown = Position(rank=1, enqueued={"a": 9}, completed={"a": 9})
    assert follow_waits([waiting(0, "a", a=9), unknown]).kind == "none"


def test_a_halted_peer_is_the_root():
    receiver = Position(rank=0, enqueued={}, completed={}, waits=(Wait(op="recv", peer=1),))
    assert follow_waits([receiver, halted(1), halted(2)]).suspects == (1,)


def test_a_mismatch_needs_a_clear_majority_to_name_a_rank():
    positions = [waiting(0, "a", shape="4", a=9), waiting(1, "a", shape="8", a=9), waiting(2, "a", shape="8", a=9)]
    assert follow_waits(positions) == Finding(kind="mismatch", suspects=(0,), involved=(0, 1, 2), group="a", seq=10)
    assert follow_waits(positions[:2]) == Finding(kind="mismatch", involved=(0, 1), group="a", seq=10)


def test_an_unknown_operation_is_no_mismatch():
    assert follow_waits([waiting(0, "a", a=9), waiting(1, "a", op="", a=9)]).kind == "none"


def test_a_long_cycle_is_found_and_a_chain_is_not_one():
    ring = [waiting(rank, f"g{rank}", **{f"g{rank}": 1, f"g{(rank + 1) % 3000}": 1}) for rank in range(3000)]
    assert follow_waits(ring) == Finding(kind="cycle", involved=tuple(range(3000)))
    assert follow_waits(ring[1:]).kind == "none"
