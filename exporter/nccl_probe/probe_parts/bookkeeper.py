"""Gives the account its samples of the training thread: the pace's, or its own where the pace has failed."""

from __future__ import annotations

from .activities import spot_of
from .hooks import Hooks
from .host import Host
from .pace import Attempt, Sample


class Bookkeeper:
    def __init__(self, host: Host, hooks: Hooks) -> None:
        self._host, self._hooks = host, hooks
        self.failure: str | None = None
        self.sees_steps = False

    def note(self, attempt: Attempt, sample: Sample, now: float, wall_ahead: float) -> None:
        self.sees_steps = sample.sees_steps
        attempt.account.note(sample.activity, self._hooks.steps.count, self.sees_steps, now, wall_ahead)

    def look(self, attempt: Attempt, now: float, wall_ahead: float) -> None:
        top = self._host.training_frame()
        activity = spot_of(top, self._host, False)[0] if top else "other"
        if attempt.world.is_current():
            self.note(attempt, Sample(activity, self.sees_steps), now, wall_ahead)
        else:
            attempt.account.note_without_group(activity, now, wall_ahead)
