"""Numbers the ranks of launchers that do not put the number into a rank's starting environment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nccl_exporter.identity.environment import first_number

Env = Mapping[str, str]
_NODE_NUMBER = ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID", "RANK")
_NODE_COUNT = ("NNODES", "SLURM_JOB_NUM_NODES")
_MEETING = ("MASTER_ADDR", "MASTER_PORT")


class Member(NamedTuple):
    pid: int
    env: Env
    hosts_store: bool


def number_lightning(parent: Member, children: Sequence[Member]) -> dict[int, Env]:
    """Its first rank starts the others, and tells them all but their global rank. Returns what each one lacks."""
    local_ranks = [first_number(child.env, ("LOCAL_RANK",)) or 0 for child in children]
    told = children[0].env
    world, node = first_number(told, ("WORLD_SIZE",)), first_number(told, ("NODE_RANK",))
    size = len(children) + 1
    if world is None or node is None or sorted(local_ranks) != list(range(1, size)) or world % size:
        return {}
    meeting = {name: told[name] for name in _MEETING if name in told}
    members = zip((parent, *children), (0, *local_ranks), strict=True)
    return {member.pid: meeting | _place(node * size + local, local, size, world) for member, local in members}


def number_spawned(children: Sequence[Member]) -> dict[int, Env]:
    """`mp.spawn` numbers its processes in the order of their start, and scripts add their node's offset."""
    told, size = children[0].env, len(children)
    node = first_number(told, _NODE_NUMBER)
    # Rank 0 hosts the store. If another process does, the script numbers its ranks in some way of its own.
    if any(child.hosts_store for child in children[1:]):
        return {}
    if children[0].hosts_store:
        node = 0
    elif not node:
        return {}
    stated = first_number(told, ("WORLD_SIZE",)) or 0
    if stated < (node + 1) * size or stated % size:  # Where it is set at all, it then counts nodes.
        stated = size * max(first_number(told, _NODE_COUNT) or stated, node + 1)
    return {child.pid: _place(node * size + local, local, size, stated) for local, child in enumerate(children)}


def _place(rank: int, local_rank: int, local_size: int, world: int) -> dict[str, str]:
    numbers = {"RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_size, "WORLD_SIZE": world}
    return {name: str(number) for name, number in numbers.items()}
