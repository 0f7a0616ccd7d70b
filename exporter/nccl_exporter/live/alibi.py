"""Remembers whether a rank was already waiting when it stopped, timed out or died."""

from nccl_exporter.blame.kinds import HALTED_STATES
from nccl_exporter.events.ranks import RankState
from nccl_exporter.live.rank_state import Situation
from nccl_exporter.state.rank import Rank

# A rank that gives up waiting moves its counters once more. Only progress this much later is a recovery.
_MOVED_ON = 3.0


class Alibi:
    """A rank that was already waiting when it stopped, timed out or died is a victim, however it looks now."""

    def __init__(self) -> None:
        self._in_the_clear: bool | None = None
        self._waited_at = self._gave_up_at = float("-inf")
        self._recovered_after = float("inf")

    def holds(self, rank: Rank, state: RankState, at: Situation) -> bool:
        if at.gpu and at.gpu.lost:
            return False
        if rank.ended or rank.run_state == "T":
            if self._in_the_clear is None:  # It was like this when the daemon first saw it.
                self._in_the_clear = at.progress is None
            if rank.blocked or (rank.ended and self._may_have_given_up(at)):
                self._in_the_clear = True
        elif state is RankState.UNRESPONSIVE:
            self._in_the_clear = False
        else:
            self._in_the_clear = rank.blocked or state not in (RankState.RUNNING, *HALTED_STATES)
            self._note_waiting(rank, state, at)
        return self._in_the_clear or (at.progress or 0) < self._gave_up_at + _MOVED_ON

    def _may_have_given_up(self, at: Situation) -> bool:
        return (at.progress or 0) < self._waited_at + _MOVED_ON and (at.all_moved or 0) <= self._recovered_after

    def _note_waiting(self, rank: Rank, state: RankState, at: Situation) -> None:
        if state is RankState.WAITING:
            self._waited_at = at.now
            # A wait that ends for every rank here, short of its timeout, has ended well.
            pending = rank.record.pending if rank.record else ()
            is_timed = bool(pending) and all(op.timeout for op in pending)
            self._recovered_after = (at.progress or 0) + at.threshold if is_timed else float("inf")
        waited = at.now - (at.progress or at.now)
        if rank.record and any(op.timeout and waited >= op.timeout - 3 for op in rank.record.pending):
            self._gave_up_at = at.now
