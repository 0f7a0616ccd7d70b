"""Joins the nodes' evidence of one job, and asks `judge`."""

from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.blame import JobEvidence, RankEvidence, Sign, Status, judge
from nccl_exporter.blame.excuses import ASSUMED_TIMEOUT
from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.attempts import Part, by_attempt, without_repeats
from nccl_exporter.inspection.formats import Bundle
from nccl_exporter.pace import Pace, explain


class Watchdog(NamedTuple):
    seconds_left: float
    is_assumed: bool  # no rank told its timeout


class WholeJob:
    """A bundle, with its joint evidence and the verdict on that."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.title, self.unseen_nodes = bundle, bundle.job, bundle.unseen_nodes
        answers = without_repeats([Part(node, job) for node in bundle.nodes for job in node.jobs])
        self.parts, self.earlier_parts = by_attempt(answers)
        self.evidence = self._join()
        self.verdict = judge(self.evidence)
        self.status, self.states = self.verdict.status, self.evidence.states
        self.ranks = {rank.rank: rank for rank in sorted(self.evidence.ranks, key=lambda rank: rank.rank)}
        self.waiters = self.evidence.select(self.verdict.waiters)
        self.seen_at = {rank.rank: part.node.time for part in self.parts for rank in part.ranks}  # by its node's clock

    def _join(self) -> JobEvidence:
        held = [part.job.evidence for part in self.parts]
        if any(each.ranks for each in held):
            # A node that holds none of the ranks knows only what its logs say.
            held = [each if each.ranks else replace(each, world_size=0, breakdowns={}) for each in held]
        joined = JobEvidence.join(*held)
        # Two nodes may go by one name. What is left of a larger, earlier world must not stand in for an unseen rank.
        live = [rank.rank for each in held for rank in each.ranks if not rank.exit]
        return replace(
            joined,
            ranks=tuple(rank for rank in joined.ranks if rank.rank < joined.world_size),
            mixes_worlds=joined.mixes_worlds or len(set(live)) < len(live),
            lacks_nodes=bool(self.unseen_nodes),
        )

    @property
    def key(self) -> JobKey:
        return self.parts[0].job.key if self.parts else JobKey("", self.title)

    @cached_property
    def pace(self) -> Pace | None:
        """Of a job that is running."""
        return explain(self.evidence) if self.status is Status.RUNNING else None

    @cached_property
    def unseen_ranks(self) -> list[int]:
        return [rank for rank in range(min(self.evidence.world_size, limits.RANKS_PER_JOB)) if rank not in self.ranks]

    @property
    def step(self) -> int | None:
        return max((part.job.step for part in self.parts if part.job.step is not None), default=None)

    @property
    def threshold(self) -> float | None:
        return max((part.job.threshold for part in self.parts if part.job.threshold), default=None)

    @property
    def is_limited(self) -> bool:
        """Whether some node kept its ranks' stacks back, for want of a credential."""
        return any(part.node.is_limited and part.ranks for part in self.parts)

    @property
    def is_muted(self) -> bool:
        return any(part.job.is_muted for part in self.parts)

    def quiet_for(self, rank: RankEvidence) -> float:
        return max(self.seen_at[rank.rank] - rank.still_since, 0)

    @property
    def stalled_for(self) -> float | None:
        return max(map(self.quiet_for, self.waiters), default=0) if self.status is Status.STALLED else None

    @property
    def watchdog(self) -> Watchdog | None:
        """The time until the first timeout. None where no watchdog sees any of the waits."""
        watched = [rank for rank in self.waiters if Sign.SPINNING not in rank.signs]
        if self.status is not Status.STALLED or not watched:
            return None
        told = [wait.timeout - self.quiet_for(rank) for rank in watched for wait in rank.waits if wait.timeout]
        return Watchdog(min(told or [ASSUMED_TIMEOUT - self.quiet_for(rank) for rank in watched]), is_assumed=not told)
