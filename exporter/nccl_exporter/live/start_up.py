"""Where a rank stands before its first collective has completed."""

from nccl_exporter.blame import Sign
from nccl_exporter.events.probe import Stack
from nccl_exporter.live.rank_state import Situation, current_stack
from nccl_exporter.state.rank import Rank

# The probe has nothing to say until the process group exists, so py-spy is asked, within these ages.
_FIRST_LOOK, _LAST_LOOK = 20.0, 3600.0
_LOOK_EVERY = 15.0


def _is_in_rendezvous(stack: Stack) -> bool:
    return any(frame.function == "init_process_group" and "/torch/" in frame.file for frame in stack.frames)


def start_up_sign(rank: Rank, at: Situation) -> Sign | None:
    """Without a probe, a rank that has its process group may be training, and tells nothing."""
    stack = current_stack(rank, at.now)
    is_current = rank.probe_is_fresh(at.now) or (rank.spied is not None and at.now - rank.spied.at < 3 * _LOOK_EVERY)
    if stack is None or not is_current:
        return None
    if _is_in_rendezvous(stack) or (rank.record and (rank.blocked or stack.blocked or stack.launching)):
        return Sign.CONNECTING
    is_known_early = not stack.blocked and (rank.record or not rank.backend)
    return Sign.LATE if is_known_early and at.age >= at.threshold else None


class StartUpLooks:
    """Paces py-spy, which may also fail: a launcher's child need not be Python."""

    def __init__(self) -> None:
        self._asked_at = float("-inf")
        self._backend = ""

    def is_due(self, rank: Rank, at: Situation) -> bool:
        if not _FIRST_LOOK <= at.age < _LAST_LOOK or at.now - self._asked_at < _LOOK_EVERY:
            return False
        may_be_early = not self._backend or (rank.spied is not None and _is_in_rendezvous(rank.spied.stack))
        if not (may_be_early or rank.record) or rank.probe_is_fresh(at.now):
            return False
        self._asked_at, self._backend = at.now, rank.backend
        return True
