"""The pace and the account share a thread, and neither's faults cost the other anything."""

from types import SimpleNamespace

import pytest

from nccl_probe.probe_parts import bookkeeper, pace
from nccl_probe.probe_parts.bookkeeper import Bookkeeper
from nccl_probe.probe_parts.hooks import Hooks
from nccl_probe.probe_parts.pace import Attempt, Pace
from nccl_probe.probe_parts.sampler import Sampler


class Rank:
    """It takes a step each second, and saves from second 60 to second 80."""

    def __init__(self, monkeypatch):
        self.now, self.has_group = 1.0, True
        self._steps = SimpleNamespace(ends=[], count=0, leaders=1)
        hooks, host = Hooks(), SimpleNamespace(training_frame=object)
        hooks.steps = self._steps
        for module in (pace, bookkeeper):
            monkeypatch.setattr(module, "spot_of", self._spot)
        world = SimpleNamespace(
            is_current=lambda: self.has_group,
            calls_begun=lambda: self._steps.count,
            timed_spans=list,
            backend=SimpleNamespace(family="nccl"),
            groups=[],
            identity={"rank": 0, "world_size": 1},
        )
        self.pace, self.bookkeeper = Pace(host, SimpleNamespace(timed=False), hooks), Bookkeeper(host, hooks)
        self.pace.attempt = Attempt(world)
        self.account, self._sampler = self.pace.attempt.account, Sampler(self.pace, self.bookkeeper)

    def _spot(self, *_):
        return "checkpoint" if 60 <= self.now < 80 else "other", (("train.py", "main", 1),)

    def run_until(self, end):
        while self.now < end:
            ends = self._steps.ends
            if self.has_group and self._spot()[0] == "other" and (not ends or ends[-1][1] < int(self.now)):
                self._steps.count += 1
                self.account.moves += 1
                ends.append((self._steps.count, int(self.now)))
            self.now = max(self._sampler.turn(self.now, 0), self.now + 0.001)

    def booked(self):
        return self.account.describe()["slots"][0]


def fail(*_):
    raise ZeroDivisionError("a fault")


@pytest.fixture
def rank(monkeypatch):
    return Rank(monkeypatch)


@pytest.mark.parametrize("fails_at", [0, 30, 70, 120])
@pytest.mark.parametrize("part", ["look", "_count_steps", "_spot", "_close_slice_if_due"])
def test_the_account_is_the_same_whenever_and_wherever_the_pace_fails(rank, part, fails_at):
    rank.run_until(fails_at)
    setattr(rank.pace, part, fail)
    rank.run_until(120)
    expected = {"seen": 119, "lost": 20, "checkpointing": 20, "save": 1}
    assert (rank.booked(), rank.booked()["save"]) == (pytest.approx(expected, abs=1.5), 1)
    assert rank.bookkeeper.failure is None
    assert (rank.pace.failure is None) == (fails_at == 120)


def test_a_fault_that_passes_costs_neither_anything(rank):
    rank.run_until(30)
    rank.pace.look = fail
    rank.run_until(31.5)
    del rank.pace.look
    rank.run_until(120)
    assert (rank.pace.failure, rank.booked()["seen"]) == (None, pytest.approx(119, abs=1.5))


def test_the_pace_goes_on_when_the_account_fails(rank):
    rank.account.note = fail
    rank.run_until(120)
    assert rank.bookkeeper.failure == "its time is not accounted for, after ZeroDivisionError: a fault"
    assert (rank.pace.failure, rank.pace.totals()["checkpoint"]) == (None, pytest.approx(20, abs=1))


@pytest.mark.parametrize("has_pace", [True, False])
def test_a_save_after_the_group_has_gone_is_booked(rank, has_pace):
    if not has_pace:
        rank.pace.look = fail
    rank.run_until(59)
    rank.has_group = False
    rank.run_until(90)
    assert rank.booked()["checkpointing"] == pytest.approx(20, abs=1)
