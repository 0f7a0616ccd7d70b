"""Joins the nodes' evidence of one job, asks `judge`, and says how the job is."""

from collections import Counter
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.blame import JobEvidence, NodesWord, RankEvidence, Reason, Sign, Verdict, evidence_of_failure, judge
from nccl_exporter.events.base import JobKey
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.attempts import Part, by_attempt, without_repeats
from nccl_exporter.inspection.formats import Bundle, LoggedFailure, RankDetail

_ASSUMED_TIMEOUT = 600.0
_LOG_DELAY = 60.0
_NO_FAULT = (Cause.COLLECTIVE_TIMEOUT, Cause.WATCHDOG_HANG, Cause.TERMINATED, Cause.UNKNOWN)


class Status(StrEnum):
    """In the order in which jobs are listed."""

    STALLED = "stalled"
    FAILED = "failed"
    UNKNOWN = "unknown"  # too little is in sight to tell
    PAUSED = "paused"  # no rank makes progress, and none is known to wait
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    ENDED = "ended"


class SeenRank(NamedTuple):
    detail: RankDetail
    evidence: RankEvidence
    now: float  # by its node's clock

    @property
    def quiet_for(self) -> float:
        since = self.evidence.quiet_since or self.detail.last_progress or self.detail.started
        return max(self.now - since, 0)


class Watchdog(NamedTuple):
    seconds_left: float
    is_assumed: bool  # no rank told its timeout


class WholeJob:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.title, self.unseen_nodes = bundle, bundle.job, bundle.unseen_nodes
        answers = without_repeats(Part(node, job) for node in bundle.nodes for job in node.jobs)
        self.parts, self.earlier_parts = by_attempt(answers)
        self.evidence = self._join()
        details = {rank.rank: (rank, part.node.time) for part in self.parts for rank in part.job.ranks}
        self.ranks = {
            rank.rank: SeenRank(details[rank.rank][0], rank, details[rank.rank][1])
            for rank in sorted(self.evidence.ranks, key=lambda rank: rank.rank)
        }
        self.states = Counter(rank.detail.state for rank in self.ranks.values())
        self.verdict = judge(self.evidence)
        self.status = self._status()
        if self.status is not Status.STALLED:
            self.verdict = judge(self._evidence_of_failure()) if self.status is Status.FAILED else Verdict()

    def _join(self) -> JobEvidence:
        held = [part.job.evidence for part in self.parts]
        joined = JobEvidence.join(*([each for each in held if each.ranks] or held))
        # Two nodes may go by one name. What is left of a larger, earlier world must not stand in for an unseen rank.
        live = [rank.rank for each in held for rank in each.ranks if not rank.exit]
        return replace(
            joined,
            ranks=tuple(rank for rank in joined.ranks if rank.rank < joined.world_size),
            mixes_worlds=joined.mixes_worlds or len(set(live)) < len(live),
        )

    def _status(self) -> Status:
        states = self.states
        if states[RankState.TERMINATING]:
            return Status.ENDING
        if self.evidence.waiting or self.verdict.names_something:
            return Status.STALLED
        is_at_work = states[RankState.RUNNING] or states[RankState.STARTING]
        codes = [rank.exit.code for rank in self.evidence.ranks if rank.exit]
        if not is_at_work and [failure.cause for _, failure in self.logged_failures[:1]] == [Cause.TERMINATED]:
            return Status.ENDING
        if any(codes) or (self.logged_failures and not is_at_work):
            return Status.FAILED
        if states[RankState.RUNNING]:
            return Status.RUNNING
        is_blind = states[RankState.UNKNOWN] or any(part.job.blindness for part in self.parts)
        if not states or is_blind or self.evidence.unseen or self.evidence.mixes_worlds:
            return Status.UNKNOWN
        return Status.STARTING if is_at_work else Status.ENDED if len(codes) == len(self.ranks) else Status.PAUSED

    @cached_property
    def logged_failures(self) -> list[tuple[str, LoggedFailure]]:
        """Of this attempt, each with its node. A fault comes before the waiting that follows it."""
        start = min((rank.started for part in self.parts for rank in part.job.ranks), default=0)
        # With no rank in sight, only steps on another node show that the job was started again.
        start = max([start, *((part.job.stepped_at or 0) - _LOG_DELAY for part in self.parts if not part.job.failure)])
        found = [(part.node.node, part.job.failure) for part in self.parts if part.job.failure]
        current = [(node, failure) for node, failure in found if (failure.at or 0) >= start]
        return sorted(current, key=lambda each: (each[1].cause in _NO_FAULT, each[1].at or 0))

    def _evidence_of_failure(self) -> JobEvidence:
        words = [NodesWord(node, each.cause, each.at or 0, each.suspects) for node, each in self.logged_failures]
        return evidence_of_failure(self.evidence, words, all_nodes_answered=not self.unseen_nodes)

    @property
    def cause(self) -> Cause:
        """In the terms of `analyze`. A stall is named for the failure that it would end in."""
        if self.status is Status.FAILED:
            return self.logged_failures[0][1].cause if self.logged_failures else Cause.UNKNOWN
        if self.status is not Status.STALLED:
            return Cause.NONE
        if self.verdict.breakdowns:
            return Cause.GPU_FAULT if any(each.gpu_uuid for each in self.verdict.breakdowns) else Cause.NETWORK_ERROR
        is_dispute = self.verdict.reason in (Reason.MISMATCH, Reason.CYCLE)
        return Cause.COLLECTIVE_MISMATCH if is_dispute else Cause.COLLECTIVE_TIMEOUT

    @property
    def key(self) -> JobKey:
        named = next((part.job for part in self.parts), None)
        return JobKey(named.training_namespace, named.training_job) if named else JobKey("", self.title)

    def nodes_of(self, ranks: tuple[int, ...]) -> list[str]:
        return sorted({self.ranks[rank].evidence.node for rank in ranks if rank in self.ranks})

    @property
    def suspect_nodes(self) -> list[str]:
        return [self.verdict.node] if self.verdict.node else self.nodes_of(self.verdict.suspects)

    @cached_property
    def unseen_ranks(self) -> list[int]:
        return [rank for rank in range(min(self.evidence.world_size, limits.RANKS_PER_JOB)) if rank not in self.ranks]

    @property
    def step(self) -> int | None:
        return max((part.job.step for part in self.parts if part.job.step is not None), default=None)

    @cached_property
    def waiters(self) -> list[SeenRank]:
        """Ranks that spin count only once some rank is seen to hold them up."""
        signs = {Sign.WAITING, Sign.CONNECTING, *[Sign.SPINNING] * bool(self.verdict.suspects)}
        return [rank for rank in self.ranks.values() if rank.evidence.signs & signs]

    @property
    def stalled_for(self) -> float | None:
        return max((rank.quiet_for for rank in self.waiters), default=0) if self.status is Status.STALLED else None

    @property
    def watchdog(self) -> Watchdog | None:
        """None where no watchdog sees any of the waits."""
        watched = [rank for rank in self.waiters if Sign.SPINNING not in rank.evidence.signs]
        if self.status is not Status.STALLED or not watched:
            return None
        told = [wait.timeout - rank.quiet_for for rank in watched for wait in rank.evidence.waits if wait.timeout]
        return Watchdog(min(told or [_ASSUMED_TIMEOUT - rank.quiet_for for rank in watched]), is_assumed=not told)
