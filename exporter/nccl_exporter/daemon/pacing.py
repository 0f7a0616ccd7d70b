"""Decides when the state is judged: at once on news, at each tick unless all is calm, and for a reader."""

from collections.abc import Callable

from nccl_exporter.sources.base import TICK, next_tick

_AFTER_LOOKS = 0.03  # Ranks are looked at on the tick, and that is done by then.
_LEAST_GAP = 0.1
_JUDGING_SHARE = 0.01  # of a core, for snapshots between ticks


class Pacing:
    """Times are monotonic."""

    def __init__(self) -> None:
        self._tick_at = self._free_at = float("-inf")
        self._is_called_for = self._is_behind = False

    def note_news(self) -> None:
        self._is_called_for = self._is_behind = True

    def note_figures(self) -> None:
        self._is_behind = True

    def ask(self, now: float) -> bool:
        """A reader's thread asks. Returns whether a better snapshot will come at once, if the loop is woken."""
        if not self._is_behind or self._is_called_for or now < self._free_at:
            return False
        self._is_called_for = True
        return True

    @property
    def is_called_for(self) -> bool:
        return self._is_called_for

    def pause(self, now: float) -> float:
        return max((min(self._tick_at, self._free_at) if self._is_called_for else self._tick_at) - now, 0)

    def is_due(self, now: float, is_calm: Callable[[float], bool]) -> bool:
        if now < self._tick_at:
            return self._is_called_for and now >= self._free_at
        self._tick_at = next_tick(now - _AFTER_LOOKS) + _AFTER_LOOKS
        self._is_called_for = self._is_called_for or not is_calm(now)
        self._is_behind = True
        return self._is_called_for

    def note_judged(self, began: float, cpu_seconds: float) -> None:
        """A flood of news or of readers gets only a small share of a core."""
        self._free_at = began + min(max(cpu_seconds / _JUDGING_SHARE, _LEAST_GAP), TICK)
        self._is_called_for = self._is_behind = False
