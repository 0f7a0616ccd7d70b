"""Books each second of one attempt as training or as lost. It is kept here so that it outlives the daemon."""

from __future__ import annotations

from collections import deque
from typing import Iterator

from .wire import SLOT_SECONDS, SLOTS_KEPT, Json

_CAUSES = {
    "checkpoint": "checkpointing",
    "data": "waiting",
    "input": "waiting",
    "feeding": "waiting",
    "evaluation": "paused",
    "compile": "paused",
}
_MOVES_AT_START_UP = 3  # Setting up has its barriers and broadcasts too.
_SHORTEST_PAUSE, _LONGEST_FIRST_STEP, _LONGEST_DOUBT = 10.0, 120.0, 600.0
_GIL_WAS_HELD = 2.0
_SAME_SAVE = 5.0


def split_by_slot(began: float, ended: float) -> Iterator[tuple[int, float]]:
    """Each slot that a stretch of Unix time touches, with its seconds there."""
    for slot in range(int(began // SLOT_SECONDS), int(ended // SLOT_SECONDS) + 1):
        seconds = min(ended, (slot + 1) * SLOT_SECONDS) - max(began, slot * SLOT_SECONDS)
        if seconds > 0:
            yield slot, seconds


class Rhythm:
    """How long the rank works between two beats. A beat is a step, or where none is seen, any progress."""

    def __init__(self) -> None:
        self._gaps: deque[float] = deque(maxlen=16)
        self.usual, self.longest = 0.0, _LONGEST_FIRST_STEP

    def add(self, gap: float) -> None:
        self._gaps.append(gap)
        ordered = sorted(self._gaps)
        self.usual = ordered[(len(ordered) - 1) // 2]
        # A long gap is part of the rhythm once it has come twice.
        longest = max(3 * ordered[-2], _SHORTEST_PAUSE) if len(ordered) > 1 else max(3 * gap, _LONGEST_FIRST_STEP)
        self.longest = min(longest, self.usual + _LONGEST_DOUBT)


class Account:
    def __init__(self) -> None:
        # The probe's main thread sets these three.
        self.moves = 0
        self.is_blocked = self.has_finished = False
        self._moves_seen = self._steps = 0
        self._steps_before: int | None = None
        self._sees_steps = False
        self._activity = ""
        self._sampled_at = self._wall_ahead = self._saved_at = 0.0
        self._begin(None)

    def _begin(self, now: float | None) -> None:
        self._since, self._until = now, now or 0
        self._slots: dict[int, dict[str, float]] = {}
        self._undecided: dict[int, float] = {}
        self._rhythm = Rhythm()
        self._trained = self._gap = 0.0
        self._has_prepared, self._has_beaten_since_save = False, True

    def note(self, activity: str, steps: int, sees_steps: bool, now: float, wall_ahead: float) -> None:
        """One sample of the training thread. `steps` are those of the process's whole life."""
        began, before = self._advance(now, wall_ahead), self._activity
        self._activity = activity
        if self._steps_before is None:
            self._steps_before = steps
        steps, moves = steps - self._steps_before, self.moves
        beats = steps - self._steps + (0 if sees_steps else moves - self._moves_seen)
        if sees_steps != self._sees_steps:
            self._rhythm = Rhythm()
        if self._ends_start_up(steps, now):
            self._begin(now)
        elif self._since is not None:
            was_unseen = now - began > _GIL_WAS_HELD and before in ("checkpoint", "compile")
            self._has_beaten_since_save |= beats > 0
            self._spend(before if was_unseen else activity, began, now)
            self._decide(beats, now)
        self._steps, self._moves_seen, self._sees_steps = steps, moves, sees_steps

    def note_without_group(self, activity: str, now: float, wall_ahead: float) -> None:
        """Many jobs save once more after they have destroyed their group."""
        began = self._advance(now, wall_ahead)
        if activity == "checkpoint" and self._since is not None:
            self._spend(activity, began, now)
            self._until = now

    def _advance(self, now: float, wall_ahead: float) -> float:
        began = max(self._sampled_at or now, now - SLOTS_KEPT * SLOT_SECONDS)
        self._sampled_at, self._wall_ahead = now, wall_ahead
        return began

    def _ends_start_up(self, steps: int, now: float) -> bool:
        if self._since is None:
            return steps > 0 or self.moves > _MOVES_AT_START_UP
        # Loading a checkpoint takes one empty step, to make the optimizer's state.
        is_first_step = steps > self._steps and self._steps <= (1 if self._has_prepared else 0)
        return is_first_step and now - self._since < (SLOTS_KEPT - 1) * SLOT_SECONDS

    def _spend(self, activity: str, began: float, now: float) -> None:
        cause = _CAUSES.get(activity)
        self._has_prepared |= activity in ("checkpoint", "compile")
        self._gap += 0 if cause else now - began
        for slot, seconds in split_by_slot(began + self._wall_ahead, now + self._wall_ahead):
            if cause:
                self._book(slot, seconds, "seen", "lost", cause)
            elif self._gap <= self._rhythm.usual:
                self._book(slot, seconds, "seen")
            else:
                self._undecided[slot] = self._undecided.get(slot, 0) + seconds
        if activity == "checkpoint":
            # A save's own collectives are beats too, where no step is seen.
            if self._has_beaten_since_save and (self._sees_steps or now - self._saved_at > _SAME_SAVE):
                self._book(int((now + self._wall_ahead) // SLOT_SECONDS), 1, "save")
            self._saved_at, self._has_beaten_since_save = now, False

    def _decide(self, beats: int, now: float) -> None:
        """A rank that waits for others does not know why. The rank that holds them up books the cause."""
        gap = self._gap / max(beats, 1)
        is_pause = gap > self._rhythm.longest
        if is_pause or beats:
            claims = ("lost",) if self.is_blocked else ("lost", "paused")
            for slot, seconds in self._undecided.items():
                self._book(slot, seconds, "seen", *(claims if is_pause else ()))
            self._undecided = {}
        if beats:
            self._rhythm.add(gap)
            self._gap = 0
        self._until = now - sum(self._undecided.values())

    def _book(self, slot: int, amount: float, *claims: str) -> None:
        if slot not in self._slots:
            recent = {number: each for number, each in self._slots.items() if abs(number - slot) < SLOTS_KEPT}
            self._slots = {**recent, slot: {}}
        booked = self._slots[slot]
        for claim in claims:
            booked[claim] = booked.get(claim, 0) + amount
        if claims == ("seen",):
            self._trained += amount

    def describe(self) -> Json:
        """It is called from another thread than the one that books."""
        return {
            "since": self._since,
            "until": round(self._until, 2),
            "trained": round(self._trained, 2),
            "has_steps": self._steps > 0,
            "has_finished": self.has_finished,
            "cause": _CAUSES.get(self._activity, ""),
            "slots": {
                slot: {claim: round(amount, 1) for claim, amount in booked.copy().items()}
                for slot, booked in self._slots.items()
            },
        }
