"""What one rank's probe books. The samples are a quarter of a second apart."""

from collections import Counter

import pytest
from msgspec import convert

from nccl_exporter.events.probe import Account as Told
from nccl_probe.probe_parts.account import Account
from nccl_probe.probe_parts.wire import SLOTS_KEPT


class Rank:
    def __init__(self, has_optimizer=True):
        self.account, self.now, self.steps, self._has_optimizer = Account(), 1000.0, 0, has_optimizer
        self.spend(1)

    def spend(self, seconds, activity="other", every=0.25):
        for _ in range(round(seconds / every)):
            self.now += every
            self.account.note(activity, self.steps, self.steps > 1, self.now, 50.0)

    def train(self, steps, seconds=1):
        for _ in range(steps):
            self.spend(seconds - 0.25)
            self.steps += self._has_optimizer
            self.account.moves += 1
            self.spend(0.25)
        return self

    @property
    def told(self):
        return convert(self.account.describe(), Told)

    @property
    def booked(self):
        totals = Counter()
        for slot in self.told.slots.values():
            totals.update(slot)
        return {claim: round(amount) for claim, amount in totals.items()}


@pytest.mark.parametrize(
    ("activity", "cause"),
    [("data", "waiting"), ("input", "waiting"), ("evaluation", "paused"), ("compile", "paused"), ("other", "paused")],
)
def test_a_pause_goes_to_its_cause_from_its_first_second(activity, cause):
    rank = Rank().train(21)
    rank.spend(40, activity)
    assert rank.train(20).booked == {"seen": 80, "lost": 40, cause: 40}


def test_seconds_that_may_be_a_long_step_or_a_pause_are_not_booked_yet():
    rank = Rank().train(21)
    rank.spend(8)
    assert (rank.booked, rank.now - rank.told.until) == ({"seen": 21}, 7)
    assert rank.train(1).booked == {"seen": 29}


def test_a_rank_that_waits_for_others_names_no_cause():
    rank = Rank().train(21)
    rank.account.is_blocked = True
    rank.spend(41, "communication")
    assert rank.booked == {"seen": 61, "lost": 40}


@pytest.mark.parametrize("seconds", [0.25, 5, 45, 100])
def test_long_steps_are_training(seconds):
    assert Rank().train(9, seconds).booked == {"seen": 8 * seconds}


def test_collectives_are_training_only_where_no_step_is_seen():
    stepless, stepping = Rank(has_optimizer=False).train(24), Rank().train(21)
    for rank in (stepless, stepping):
        for _ in range(30):
            rank.account.moves += 1
            rank.spend(1)
    assert (stepless.booked, stepping.booked) == ({"seen": 50}, {"seen": 50, "lost": 29, "paused": 29})


def test_start_up_lasts_through_its_collectives_and_the_empty_step_of_a_checkpoints_loading():
    rank = Rank()
    for _ in range(30):
        rank.account.moves += 1
        rank.spend(1)
    rank.train(1).spend(20, "checkpoint")
    began = rank.train(1).now
    assert (rank.train(10).told.since, rank.booked) == (began, {"seen": 10})


def test_a_save_counts_once_though_it_holds_the_gil_or_comes_after_the_group_has_gone():
    rank = Rank().train(11)
    rank.spend(1, "checkpoint")
    rank.spend(9, "other", every=9)
    rank.spend(2, "checkpoint")
    rank.train(10)
    for activity in ("other", "checkpoint", "checkpoint"):
        rank.now += 4
        rank.account.note_without_group(activity, rank.now, 50.0)
    assert rank.booked == {"seen": 40, "lost": 20, "checkpointing": 20, "save": 2}


def test_a_save_counts_once_when_one_sample_finds_both_it_and_the_step_before():
    rank = Rank().train(11)
    for _ in range(3):
        rank.spend(1)
        rank.steps += 1
        rank.spend(2, "checkpoint")
    assert rank.booked["save"] == 3


def test_only_the_latest_slots_are_kept():
    rank = Rank().train(3000)
    rank.spend(86400, every=86400)
    assert len(rank.told.slots) <= SLOTS_KEPT
    assert max(slot["seen"] for slot in rank.told.slots.values()) == 180
