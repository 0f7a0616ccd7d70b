"""Finds the families whose ranks must be numbered together: Lightning's own launcher, and `mp.spawn`."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from nccl_exporter.identity.families import Env, Member, number_lightning, number_spawned
from nccl_exporter.sources.procfs import Procfs
from nccl_exporter.sources.ranks.tracked import TrackedProcess

# `multiprocessing` starts helpers of its own beside the ranks. They do not import torch, and are smaller than this.
_LEAST_RANK_KIB = 100_000


def number_families(procfs: Procfs, processes: Collection[TrackedProcess]) -> Iterator[tuple[TrackedProcess, Env]]:
    by_pid = {
        tracked.pid: tracked for tracked in processes if tracked.process.backend and not tracked.process.has_probe
    }
    children_of: dict[int, list[TrackedProcess]] = defaultdict(list)
    for tracked in sorted(by_pid.values(), key=lambda tracked: (tracked.start_ticks, tracked.pid)):
        children_of[tracked.parent].append(tracked)
    for parent, children in children_of.items():
        if all(child.is_rank for child in children):
            continue
        members = [_member(child) for child in children]
        if all(child.is_spawned for child in children):
            numbers = number_spawned(members) if _are_all_there(procfs, parent, by_pid.keys()) else {}
        elif parent in by_pid and not any("RANK" in child.started_with for child in children):
            numbers = number_lightning(_member(by_pid[parent]), members)
        else:
            continue
        yield from ((by_pid[pid], env) for pid, env in numbers.items())


def _member(tracked: TrackedProcess) -> Member:
    return Member(tracked.pid, tracked.started_with, tracked.hosts_store)


def _are_all_there(procfs: Procfs, parent: int, joined: Collection[int]) -> bool:
    """A rank that has yet to join, or has died, would shift the numbers of those after it."""
    for pid in procfs.children(parent):
        if pid not in joined:
            try:
                if procfs.stat(pid).state == "Z" or sum(procfs.status(pid, b"VmRSS")) > _LEAST_RANK_KIB:
                    return False
            except OSError:
                return False
    return True
