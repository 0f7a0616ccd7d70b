"""What one live rank's state amounts to as evidence."""

from collections.abc import Sequence

from nccl_exporter.blame.evidence import Sign, start_signs
from nccl_exporter.blame.kinds import HALTED_STATES
from nccl_exporter.events.positions import Wait
from nccl_exporter.events.ranks import RankState
from nccl_exporter.live.rank_state import Situation, current_stack, gpu_works_unrecorded
from nccl_exporter.live.stack_reading import SPINNING_GPU, is_plainly_elsewhere
from nccl_exporter.live.start_up import start_up_sign
from nccl_exporter.state.rank import Rank

# A host runs on for a moment after the last progress, and the probe remembers a move for 3 s.
_RUNS_ON = 8.0


class SignReader:
    def __init__(self) -> None:
        self._host_moved_at = float("-inf")
        self.connecting_since: float | None = None

    def read(self, rank: Rank, state: RankState, waits: Sequence[Wait], at: Situation) -> set[Sign]:
        stack = current_stack(rank, at.now)
        if stack and stack.interpreting:
            self._host_moved_at = at.now
        at_start = start_up_sign(rank, at) if is_starting(state, at) else None
        self.connecting_since = (self.connecting_since or at.now) if at_start is Sign.CONNECTING else None
        if at_start:
            is_brief = self.connecting_since is not None and at.now - self.connecting_since < at.threshold
            return set() if is_brief else {at_start}
        if state is RankState.WAITING:
            return {Sign.WAITING, *({Sign.UNWATCHED} if rank.record and rank.record.unwatched else start_signs(waits))}
        if state is RankState.BUSY and gpu_works_unrecorded(rank, at) and self._host_moved_at < at.now:
            # A main thread that sleeps or joins says nothing of the thread that feeds the GPU.
            is_in_a_call = stack is not None and not is_plainly_elsewhere(stack)
            is_parked = is_in_a_call and self._host_moved_at < (at.progress or 0) + _RUNS_ON
            spins = is_parked and at.own_utilization >= SPINNING_GPU
            return {Sign.COMPUTING, Sign.SPINNING} if spins else {Sign.COMPUTING}
        return {Sign.HALTED} if state in HALTED_STATES else set()


def is_starting(state: RankState, at: Situation) -> bool:
    """Whether it has yet to make progress. A rank with no probe is `unknown` once its start has taken long."""
    return at.progress is None and state in (RankState.STARTING, RankState.UNKNOWN)
