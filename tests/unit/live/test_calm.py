"""A calm node is judged seldom, and no trouble is found later for it."""

import pytest
from msgspec.structs import replace

from nccl_exporter.daemon.pacing import Pacing
from nccl_exporter.events.base import CollectorHealth, Dropped
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.gpus import GpuReading, GpusRead
from nccl_exporter.events.logs import Progress, Timeout
from nccl_exporter.events.probe import Account
from nccl_exporter.events.schedulers import PodsSeen
from nccl_exporter.live.calm import Calm, is_routine
from tests.support.ranks import Node

FILE = (1, 2)


class PacedNode(Node):
    """Judged as the daemon's loop does it, or at every tick."""

    def __init__(self, rests=True):
        super().__init__()
        self.rests, self.pacing, self.calm, self.judged = rests, Pacing(), None, 0
        self.books_time, self.is_blind = True, False

    def apply(self, *events):
        super().apply(*events)
        if not all(map(is_routine, events)):
            self.pacing.note_news()

    def tick(self, seconds=1):
        for _ in range(seconds):
            self.mono += 1
            for rank in [] if self.is_blind else self.ranks:
                seen = rank.report()
                if seen.record and self.books_time:
                    seen = replace(seen, record=replace(seen.record, account=Account()))
                self.apply(seen)
            self.apply(CollectorHealth("logs", True))
            if self.pacing.is_due(self.mono, lambda now: self.rests and self.calm and self.calm.holds(now)):
                self.state.expire(self.now)
                self.snapshot, incidents, _ = self.assessor.assess(self.now)
                self.incidents += incidents
                self.calm, self.judged = Calm(self.state, self.snapshot), self.judged + 1
                self.pacing.note_judged(self.mono, 0)

    def judgements_in(self, seconds):
        before = self.judged
        self.tick(seconds)
        return self.judged - before


def training(rests=True, **options):
    node = PacedNode(rests)
    node.launch(4, logs=(FILE,), **options)
    node.tick(21)
    return node


def test_an_idle_node_and_a_healthy_job_are_judged_every_fifth_second():
    idle = PacedNode()
    idle.tick()
    assert (idle.judgements_in(50), training().judgements_in(50)) == (10, 10)


def test_a_job_whose_time_no_probe_books_is_judged_every_second():
    old = training()
    old.books_time = False
    assert (old.judgements_in(10), training(probe=False).judgements_in(10)) == (10, 10)


def sleeps(node):
    node.ranks[1].pause()


def is_stopped(node):
    node.ranks[1].stop()


def exits(node):
    node.ranks[1].exit()


def goes_out_of_sight(node):
    node.is_blind = True


@pytest.mark.parametrize("phase", range(5))
@pytest.mark.parametrize("fault", [sleeps, is_stopped, exits, goes_out_of_sight])
def test_trouble_shows_in_the_same_second_as_if_every_tick_were_judged(fault, phase):
    def story(rests):
        node, seen = training(rests), []
        node.tick(phase)
        for rank in node.ranks:
            if rank.number != 1:
                rank.wait()
        fault(node)
        for _ in range(30):
            node.tick()
            seen.append((node.states(), node.suspects(), dict(node.snapshot.quiet_ranks), len(node.incidents)))
        return seen

    assert story(rests=True) == story(rests=False)
    assert story(rests=True)[-1][0] != ["running"] * 4


@pytest.mark.parametrize(
    "change",
    [
        lambda node: node.launch(1, job="other"),
        lambda node: node.ranks[0].join(0, 3),
        lambda node: node.apply(LogRead("/tmp/out", FILE, (Progress(step=1), Timeout(rank=1)))),
        lambda node: node.apply(PodsSeen(())),
        lambda node: node.apply(Dropped("logs", "binary")),
        lambda node: node.apply(GpusRead((GpuReading(index=0, uuid="GPU-0", pids=(7,)),))),
    ],
)
def test_a_change_is_judged_by_the_next_tick(change):
    node = training()
    assert node.judgements_in(1) == 0
    change(node)
    assert node.judgements_in(1) == 1


def test_a_logged_step_that_no_other_follows_is_judged_while_the_ledger_takes_it_for_new():
    node = training()
    node.tick()
    node.apply(LogRead("/tmp/out", FILE, (Progress(step=7),)))
    node.tick(2)
    assert node.job.training.step == 7


def test_looks_may_be_left_out_only_while_all_is_calm():
    node = training()
    assert node.calm.quiet_after == 2
    node.ranks[0].pause()
    node.tick(3)
    assert node.calm.quiet_after == 0
