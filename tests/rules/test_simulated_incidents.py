"""A short run of the simulator through the real rules. `python -m benchmarks.incidents` is the long one."""

import pytest

from lab.simulation.incidents import FAULTS, SINGLE_FAULTS
from lab.simulation.job import Job
from lab.simulation.replay import replay
from lab.simulation.schedule import Layout, Schedule


def test_the_rules_page_once_and_name_the_culprit_or_nobody():
    for outcome in replay(range(2 * len(FAULTS))):
        incident = outcome.incident
        story = (incident.name, incident.fault, incident.disturbances, incident.culprits, outcome.named_at)
        assert not outcome.innocents, story
        assert outcome.agrees_with_judge, story
        assert not outcome.innocents_on_nodes, story
        assert outcome.pages == outcome.pages_due, story
        if outcome.pages and not incident.disturbances & {"failed_scrape", "exporter_restart"}:
            assert outcome.paged_at - incident.at <= (60 if outcome.on_page else 150), story
        if incident.fault in SINGLE_FAULTS and not incident.disturbances & {"missing_node", "earlier_pause"}:
            assert outcome.exact, story
        if incident.fault.startswith("node_lost"):
            assert incident.lost_node in outcome.unreachable, story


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
