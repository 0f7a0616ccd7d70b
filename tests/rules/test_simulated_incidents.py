"""A short run of the simulator through the real rules. `python -m benchmarks.incidents` is the long one."""

import pytest

from lab.daemon import Metrics
from lab.simulation.faults import DOUBLE_FAULTS
from lab.simulation.incidents import FAULTS, disturbances_of
from lab.simulation.job import Job
from lab.simulation.replay import replay
from lab.simulation.schedule import Layout, Schedule


def test_the_rules_page_once_and_name_the_culprit_or_nobody():
    for outcome in replay(range(len(FAULTS))):
        incident = outcome.incident
        story = (incident.name, incident.fault, incident.disturbances, incident.culprits, outcome.named_at)
        assert not outcome.innocents, story
        assert outcome.agrees_with_judge, story
        assert not outcome.innocents_on_nodes, story
        assert outcome.pages == outcome.pages_due, story
        is_undisturbed = not incident.disturbances & {"failed_scrape", "exporter_restart", "missing_node"}
        if outcome.pages and is_undisturbed:
            assert outcome.in_time, story
        if is_undisturbed and incident.fault not in DOUBLE_FAULTS:
            assert outcome.exact, story
        if incident.fault.startswith("node_lost"):
            assert incident.lost_node in outcome.unreachable, story


def test_where_the_kernel_gives_exit_codes_a_killed_rank_is_named_with_a_node_missing():
    kills = range(FAULTS.index("kill"), 60 * len(FAULTS), len(FAULTS))
    seeds = [seed for seed in kills if "missing_node" in disturbances_of(seed)][:4]
    assert not all(outcome.exact for outcome in replay(seeds))
    assert [(outcome.exact, outcome.innocents) for outcome in replay(seeds, new_kernel=True)] == [(True, set())] * 4


def test_the_simulated_cpu_enqueues_ahead_and_victims_fall_behind_too():
    schedule = Schedule(Layout(tp=2, pp=2, dp=2))
    culprit, partner, *others = schedule.freeze({0: 0}, {}, lookahead=1000)
    assert (culprit.enqueued, culprit.pending) == ({}, {})
    assert (partner.completed["tp-0-0"], partner.enqueued["tp-0-0"]) == (0, schedule.per_step["tp-0-0"])
    assert all(position.pending["0"].seq == 1 and position.completed["0"] == 0 for position in others)


@pytest.mark.parametrize("stalled", [False, True])
def test_a_node_with_8_gpus_exports_at_most_1000_series(stalled):
    job = Job(Layout(tp=2, pp=2, dp=2), gpus=True)
    job.run(20)
    if stalled:
        job.halt(3)
        job.run(15)
    lines = [line for line in job.nodes[0].scrape().splitlines() if not line.startswith("#")]
    assert any(line.startswith("nccl_halted_seqnum") for line in lines) == stalled
    assert 500 < len(lines) <= 1000


def test_a_healthy_node_exports_no_evidence_of_stalls_and_only_the_first_causes():
    job = Job(Layout(tp=2, pp=2, dp=2), gpus=True, timed=True)
    job.run(60)
    metrics = Metrics(job.nodes[0].scrape())
    of_stalls = (
        "nccl_sign",
        "nccl_waiting",
        "nccl_halted",
        "nccl_awaited",
        "nccl_reached",
        "nccl_un",
        "nccl_breakdown",
    )
    assert [sample.name for sample in metrics.samples if sample.name.startswith(of_stalls)] == []
    assert len(metrics.select("nccl_stalled_gpu_seconds_total")) == 7
