import pytest

from nccl_exporter.identity.families import Member, number_lightning, number_spawned


def places(numbers):
    return [(int(env["RANK"]), int(env["WORLD_SIZE"])) for env in numbers.values()]


@pytest.mark.parametrize(
    ("node", "local_ranks", "expected"),
    [(0, (1,), [(0, 4), (1, 4)]), (1, (1,), [(2, 4), (3, 4)]), (0, (1, 3), []), (0, (1, 2), [])],
)
def test_lightnings_ranks_are_numbered_only_when_all_are_there(node, local_ranks, expected):
    told = {"WORLD_SIZE": "4", "NODE_RANK": str(node)}
    children = [Member(10 + local, told | {"LOCAL_RANK": str(local)}, False) for local in local_ranks]
    assert places(number_lightning(Member(10, {}, node == 0), children)) == expected


@pytest.mark.parametrize(
    ("env", "host_of_store", "expected"),
    [
        ({}, 0, [(0, 2), (1, 2)]),
        ({"RANK": "1", "WORLD_SIZE": "2"}, None, [(2, 4), (3, 4)]),
        ({"NODE_RANK": "1", "WORLD_SIZE": "6"}, None, [(2, 6), (3, 6)]),
        ({"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "3"}, 0, [(0, 6), (1, 6)]),
        ({}, None, []),
        ({}, 1, []),
    ],
)
def test_spawned_ranks_are_numbered_only_where_their_node_is_known(env, host_of_store, expected):
    assert places(number_spawned([Member(10 + n, env, n == host_of_store) for n in range(2)])) == expected
