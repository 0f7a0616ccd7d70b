"""The probe's second thread, which follows the rank's pace and keeps its account.

Either goes on if the other fails, and hangs are still seen if both do.
"""

from __future__ import annotations

from .bookkeeper import Bookkeeper
from .host import OWN_THREADS
from .naming import name_thread
from .own_time import GOLDEN
from .pace import Pace
from .pristine import allocate_lock, get_ident, monotonic, sleep, time
from .wire import clean

# A look can fall in the middle of a group's creation or destruction, so one fault is not the end.
_MOST_FAULTS, _RETRY_AFTER = 3, 1.0
_ACCOUNT_ALONE_EVERY = 0.375 * GOLDEN  # out of step with any round step time


class Sampler:
    def __init__(self, pace: Pace, bookkeeper: Bookkeeper) -> None:
        self._pace, self._bookkeeper = pace, bookkeeper
        self.lock = allocate_lock()  # as the loop's
        self.stopped = False
        self._pace_faults = self._account_faults = 0  # in a row
        self._pace_retry_at = self._account_retry_at = 0.0

    def run(self) -> None:
        name_thread("nccl_pace")
        OWN_THREADS.add(get_ident())
        due = 0.0
        try:
            while not (self._pace.failure and self._bookkeeper.failure):
                sleep(max(due - monotonic(), 0.001))
                with self.lock:
                    if self.stopped:
                        return
                    now = monotonic()
                    due = self.turn(now, time() - now)
        finally:
            OWN_THREADS.discard(get_ident())

    def turn(self, now: float, wall_ahead: float) -> float:
        """Returns when the next is due."""
        due = self._follow_pace(now, wall_ahead)
        self._keep_account(due is not None, now, wall_ahead)
        return now + _ACCOUNT_ALONE_EVERY if due is None else due

    def _follow_pace(self, now: float, wall_ahead: float) -> float | None:
        """Returns when it wants its next look, or None if it has had none."""
        pace = self._pace
        if pace.failure or now < self._pace_retry_at:
            return None
        try:
            pace.wall_ahead = wall_ahead
            due = pace.look(now)
        except Exception as error:
            self._pace_faults, self._pace_retry_at = self._pace_faults + 1, now + _RETRY_AFTER
            if self._pace_faults == _MOST_FAULTS:
                pace.encoded, pace.failure = "null", _failure("its pace is not measured", error)
                # Only the pace could tell when the optimizer's steps go out of sight.
                self._bookkeeper.sees_steps = False
            return None
        self._pace_faults = 0
        return due

    def _keep_account(self, has_pace: bool, now: float, wall_ahead: float) -> None:
        bookkeeper, attempt = self._bookkeeper, self._pace.attempt
        if attempt is None or bookkeeper.failure or now < self._account_retry_at:
            return
        try:
            if has_pace and self._pace.sample:
                bookkeeper.note(attempt, self._pace.sample, now, wall_ahead)
            elif not has_pace or not attempt.world.is_current():
                bookkeeper.look(attempt, now, wall_ahead)
            else:
                return
        except Exception as error:
            self._account_faults, self._account_retry_at = self._account_faults + 1, now + _RETRY_AFTER
            if self._account_faults == _MOST_FAULTS:
                bookkeeper.failure = _failure("its time is not accounted for", error)
        else:
            self._account_faults = 0


def _failure(loss: str, error: Exception) -> str:
    return clean(f"{loss}, after {type(error).__name__}: {error}")
