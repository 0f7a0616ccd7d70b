"""Every rank's stack as one tree, outermost frame first, with the rarest branch first."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from nccl_exporter.events.probe import Frame
from nccl_exporter.inspection.formats import SharedStack, shared_stacks
from nccl_exporter.inspection.whole_job import WholeJob

# Stands between a rank's frames and those of its worker, which is another process.
WORKER = Frame("", "in a DataLoader worker:", 0)
THREAD = Frame("", "in a thread that it waits for:", 0)
BREAKS = (WORKER, THREAD)

_Path = tuple[tuple[Frame, ...], tuple[int, ...]]  # frames, and the ranks that have them


class Branch(NamedTuple):
    """Frames that the same ranks share. The branches that follow it and are deeper are inside it."""

    depth: int
    ranks: list[int]
    frames: tuple[Frame, ...]


def merged_stacks(job: WholeJob) -> list[SharedStack]:
    """Each different stack once, the rarest first."""
    suspects = job.verdict.foremost
    return sorted(shared_stacks(job.ranks.values()), key=lambda stack: _rarity(stack.ranks, suspects))


def stack_tree(job: WholeJob) -> Iterator[Branch]:
    paths = []
    for stack in merged_stacks(job):
        in_worker = (*stack.worker_frames, WORKER) if stack.worker_frames else ()
        in_thread = (*stack.thread_frames, THREAD) if stack.thread_frames else ()
        paths.append(((*in_worker, *in_thread, *stack.frames)[::-1], stack.ranks))
    return _branches(paths, 0, 0, job.verdict.foremost)


def _branches(paths: Iterable[_Path], start: int, depth: int, suspects: set[int]) -> Iterator[Branch]:
    """The paths agree on their first `start` frames."""
    forks: dict[Frame, list[_Path]] = defaultdict(list)
    for path in paths:
        if len(path[0]) > start:
            forks[path[0][start]].append(path)
    members = [(sorted(rank for _, ranks in fork for rank in ranks), fork) for fork in forks.values()]
    # A suspect's branch leads even where it shares its first frames with most of the job.
    members.sort(key=lambda member: (suspects.isdisjoint(member[0]), _rarity(member[0], suspects)))
    for ranks, fork in members:
        end = _parting(fork, start)
        yield Branch(depth, ranks, fork[0][0][start:end])
        yield from _branches(fork, end, depth + 1, suspects)


def _parting(paths: Sequence[_Path], start: int) -> int:
    first, shortest = paths[0][0], min(len(frames) for frames, _ in paths)
    differs = (at for at in range(start + 1, shortest) if any(frames[at] != first[at] for frames, _ in paths))
    return next(differs, shortest)


def _rarity(ranks: Collection[int], suspects: set[int]) -> tuple[int, bool, int]:
    return len(ranks), suspects.isdisjoint(ranks), min(ranks)
