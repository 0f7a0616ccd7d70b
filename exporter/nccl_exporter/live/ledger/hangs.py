"""Claims the time for which one attempt hangs, from its last progress. The limits are about those of the page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from nccl_exporter.blame import RankEvidence, Sign
from nccl_exporter.blame.excuses import NO_SUSPECT_SECONDS, Excuse, feed_seconds_left, longest_wait, timeout_of
from nccl_exporter.events.ranks import Basis, RankState
from nccl_exporter.goodput.phases import Claim
from nccl_exporter.goodput.spans import Spans
from nccl_exporter.live.snapshot import JobView

# A save, an evaluation or a loader can be quiet for a while, so a rank that is stuck in one has longer.
_STUCK_FOR, _STUCK_IN_WORK_FOR = 8.0, 30.0
_HELD_FOR = 30.0  # about what the rules take to confirm a suspect and page
_LONGEST_PATIENCE = 600.0  # Much later, the slots in which the hang began would be closed.
_DIES_WITHIN = 60.0
_CAUSE_LINGERS = 25.0  # After a save or a late batch, a rank has some work to do before it makes progress.
_HOLDS_UP = (Sign.HALTED, Sign.COMPUTING, Sign.LATE)
_WORK = (Claim.CHECKPOINTING, Claim.PAUSED)


class Hangs:
    """Times are Unix time."""

    def __init__(self, spans: Mapping[Claim, Spans]) -> None:
        self._spans = spans
        self._open: dict[Claim, float] = {}  # Each lasts until the next progress, whatever the ranks do meanwhile.
        self._progress = 0.0
        self._stuck_since: dict[int, float] = {}
        self._last_causes: dict[int, tuple[str, float]] = {}  # by rank
        self._last_wait: tuple[float, float] | None = None
        self.inside: defaultdict[str, Spans] = defaultdict(Spans)  # stalls, by the cause that the probes book them as
        self.end = 0.0  # of the last hang

    def follow(self, job: JobView, causes: Mapping[int, str], now: float) -> None:
        """`causes` says, by rank, what its probe books the present moment as."""
        progress = max(rank.last_progress or 0 for rank in job.ranks)
        if abs(progress - self._progress) > 0.1:
            self._open, self._progress = {}, progress
        causes = self._lingering(job.ranks, causes, now)
        stuck = (rank.rank for rank in job.ranks if rank.state is RankState.STUCK)
        self._stuck_since = {number: self._stuck_since.get(number, now) for number in stuck}
        if job.evidence.has_signs or job.verdict.excuse:
            self._open = dict(self._claims(job, causes, now)) | self._open
        for claim, since in self._open.items():
            self._add(claim, since, now)
        if Claim.STALLED in self._open:
            for cause in set(filter(None, causes.values())):
                self.inside[cause].add(self._open[Claim.STALLED], now)

    def _lingering(self, ranks: Sequence[RankEvidence], causes: Mapping[int, str], now: float) -> dict[int, str]:
        self._last_causes |= {number: (cause, now) for number, cause in causes.items() if cause}
        lingering = {}
        for rank in ranks:
            cause, at = self._last_causes.get(rank.rank, ("", 0))
            lingering[rank.rank] = cause if at > max(now - _CAUSE_LINGERS, rank.last_progress or 0) else ""
        return lingering

    def note_death(self, ended: float, timed_out_at: float | None) -> None:
        if self._last_wait and ended - self._last_wait[1] < _DIES_WITHIN:
            since = self._last_wait[0]
            self._add(Claim.STALLED if (timed_out_at or 0) > since else Claim.HUNG, since, self._last_wait[1])

    def _add(self, claim: Claim, since: float, until: float) -> None:
        self._spans[claim].add(since, until)
        if claim in (Claim.STALLED, Claim.HUNG, Claim.DEBUGGING):
            self.end = max(self.end, until)

    def _claims(self, job: JobView, causes: Mapping[int, str], now: float) -> Iterator[tuple[Claim, float]]:
        verdict, waiters = job.verdict, job.waiters
        if verdict.excuse is Excuse.DEBUGGER:
            yield Claim.DEBUGGING, _since(job.evidence.select(verdict.excused))
        if verdict.excuse or all(rank.exit for rank in job.ranks):
            return
        patience = min(longest_wait(timeout_of(job.ranks)), _LONGEST_PATIENCE)
        overdue = [rank for rank in job.ranks if self._is_overdue(rank, causes[rank.rank], patience, now)]
        if not waiters:
            if overdue:
                yield Claim.HALTED, max(_since(overdue), self._progress)
            if all(self._is_stuck_for_good(rank, causes[rank.rank]) for rank in job.ranks):
                yield Claim.STALLED, _since(job.ranks)
            return
        since = job.stalled_since
        self._last_wait = since, now
        # Ranks that made different calls, or whose hardware broke, will not recover.
        is_deadlock = job.is_stalled and not verdict.may_clear and (verdict.sides or verdict.kind.row.label)
        if overdue or (is_deadlock and now - since >= _HELD_FOR):
            yield Claim.STALLED, since
        if now - since >= _HELD_FOR and not feed_seconds_left(waiters):
            yield Claim.HELD, since
        is_sure = any(rank.basis is Basis.PROBE for rank in waiters)
        if now - since >= (min(NO_SUSPECT_SECONDS, patience) if is_sure else patience):
            yield Claim.HUNG, since

    def _is_overdue(self, rank: RankEvidence, cause: str, patience: float, now: float) -> bool:
        if rank.in_debugger or rank.grace or not any(map(rank.shows, _HOLDS_UP)):
            return False
        if rank.state is RankState.STUCK:
            return now - self._stuck_since[rank.rank] >= (_STUCK_IN_WORK_FOR if cause else _STUCK_FOR)
        if rank.state in (RankState.EXITED, RankState.UNRESPONSIVE):
            return True
        return cause not in _WORK and rank.stood_still >= patience

    @staticmethod
    def _is_stuck_for_good(rank: RankEvidence, cause: str) -> bool:
        is_idle = bool(cause or rank.awaits_input or rank.grace)
        return rank.state is RankState.STUCK and not is_idle and rank.stood_still >= _LONGEST_PATIENCE


def _since(ranks: Sequence[RankEvidence]) -> float:
    return min(rank.still_since for rank in ranks)
