"""Why one rank may stand still and not be hung: it is in a debugger, awaits input, or is in a wait that is usual."""

from typing import NamedTuple

from nccl_exporter.events.probe import Stack
from nccl_exporter.events.ranks import RankState
from nccl_exporter.live.rank_state import Situation, current_stack, main_call
from nccl_exporter.live.stack_reading import awaits_input, is_in_debugger
from nccl_exporter.state.rank import Rank
from nccl_probe.probe_parts.waits import PastWaits

# After its wait a rank has some work to do before it makes progress, and a person steps over slow lines.
_LINGERS, _DEBUGGER_LINGERS = 25.0, 120.0
_TRACED_FOR = 3.0  # strace and py-spy stop a process for moments only.
_NOT_FOR_INPUT = (RankState.STARTING, RankState.WAITING, RankState.UNRESPONSIVE, RankState.TERMINATING)
_NEVER = float("-inf")


class Excuses(NamedTuple):
    in_debugger: bool = False
    awaits_input: bool = False
    longest_wait: float = 0  # at its line, of those that ended
    grace: float = 0  # the seconds until it has waited there for twice as long


class ExcuseReader:
    def __init__(self, *, learns: bool) -> None:
        self._learns = learns
        self._past_waits = PastWaits()  # for a rank with no probe, or one that holds the GIL
        self._progress: float | None = None
        self._debugger_at = self._input_at = self._grace_until = _NEVER

    def read(self, rank: Rank, state: RankState, at: Situation) -> Excuses:
        if at.progress != self._progress:
            self._progress = at.progress
            self._past_waits.end_pause()
            self._debugger_at = self._input_at = self._grace_until = _NEVER
        if rank.ended:
            return Excuses()
        stack = current_stack(rank, at.now)
        is_traced = rank.run_state == "t" and at.now - rank.run_state_since >= _TRACED_FOR
        if is_traced or (stack and is_in_debugger(stack)):
            self._debugger_at = at.now
        longest = left = 0.0
        if stack and not (rank.blocked or stack.blocked or rank.run_state == "T"):
            if awaits_input(stack, main_call(rank, stack)):
                self._input_at = at.now
            longest, left = self._usual_wait(stack, at)
        # Its peers may count as waiting some seconds before it counts as halted.
        has_no_input = at.now - self._input_at < _LINGERS and state not in _NOT_FOR_INPUT
        is_halted = state in (RankState.STUCK, RankState.BUSY)
        if is_halted and left > 0:
            self._grace_until = at.now + min(left, _LINGERS)
        return Excuses(
            in_debugger=at.now - self._debugger_at < _DEBUGGER_LINGERS,
            awaits_input=has_no_input,
            longest_wait=round(longest, 1) if is_halted else 0,
            grace=round(max(left, self._grace_until - at.now, 0), 1) if is_halted else 0,
        )

    def _usual_wait(self, stack: Stack, at: Situation) -> tuple[float, float]:
        lines = [(frame.file, frame.line) for frame in stack.frames]
        waited, longest = self._past_waits.look(lines, at.progress or at.now - at.age, at.now)
        # The probe's memory outlives the daemon's.
        waited, longest = max(waited, stack.waited), max(longest, stack.longest_wait)
        return (longest, 2 * longest - waited) if self._learns else (0, 0)
