"""What one node claims. tests/rules/test_goodput.py has the nodes together."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from lab.log_lines import scan
from lab.simulation.lives import Life
from nccl_exporter.events.probe import Account
from nccl_exporter.events.schedulers import PodsSeen
from nccl_exporter.goodput.spans import Spans
from nccl_exporter.goodput.table import merge_slots
from tests.support.exit_barrier import STORE_LOST, at_the_barrier


def claimed(node):
    totals = Counter()
    for job in node.snapshot.jobs:
        for (_, claim), seconds in job.claims.seconds.items():
            totals[claim.value] += seconds
    return totals


@pytest.mark.parametrize("seed", range(20))
def test_no_second_of_a_span_counts_twice(seed):
    chance, spans, seconds = random.Random(seed), Spans(), set()
    for _ in range(30):
        began = chance.randrange(1000)
        ended = began + chance.randrange(-5, 60)
        spans.add(began, ended)
        seconds.update(range(began, ended))
    assert spans.by_slot() == Counter(second // 180 for second in seconds)


def test_a_healthy_slot_is_one_series_and_old_slots_go():
    life = Life("job", per_node=4)
    life.start(30)
    life.train(1500)
    [job] = life.nodes[0].snapshot.jobs
    assert [(claim, seconds) for (_, claim), seconds in job.claims.seconds.items()][:-1] == [("seen", 180)] * 5


def test_a_rank_that_takes_no_step_does_not_hold_up_those_that_do():
    trainer = Account(has_steps=True, slots={7: {"seen": 180, "lost": 10}})
    helper = Account(slots={7: {"seen": 180, "lost": 170, "waiting": 170}})
    assert merge_slots([trainer, helper])[7].items() >= {"lost": 10, "waiting": 10}.items()


def test_a_job_that_gets_its_name_late_claims_no_second_under_both():
    life = Life("job", per_node=4)
    life.start(30)
    life.train(150)
    node = life.nodes[0]
    before, [pod] = claimed(node)["seen"], node.state.pods.values()
    node.state.apply(PodsSeen((replace(pod, workload="renamed"),)), node.instant(life.job.now))
    life.train(360)
    assert [job.key.name for job in node.snapshot.jobs] == ["renamed"]
    assert 530 < before + max(claimed(node)["seen"], claimed(node)["present"]) <= 540


def test_an_error_at_the_exit_barrier_is_no_failure():
    life = Life("job", per_node=4)
    life.job.has_new_kernel = True
    life.start(30)
    life.train(60)
    life.finish()
    life.spend(None, 3)
    node = life.nodes[0]
    node.observe([life.job.logged(node, event) for event in scan(STORE_LOST + at_the_barrier())], life.job.now)
    life.spend(None, 30)
    assert [job.claims.happenings for job in node.snapshot.jobs] == [{}]


def test_a_requeued_slurm_job_holds_no_gpus_meanwhile():
    def restarting(count):
        life = Life("job", per_node=4, slurm_job="7", env={})
        life.start(30)
        life.train(60)
        life.restart(90)
        life.job._env = {"SLURM_RESTART_COUNT": count} if count else {}
        life.start(30)
        return claimed(life.nodes[0])["restarting"]

    assert (restarting(None), restarting("1")) == (pytest.approx(90, abs=3), 0)
