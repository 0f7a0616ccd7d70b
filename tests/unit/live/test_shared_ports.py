"""A port's counters do not tell whose traffic it carried."""

import pytest

from nccl_exporter.blame import JobEvidence, judge
from nccl_exporter.events.hardware import PortReading, PortsRead
from tests.support.ranks import Node


def run(nodes, seconds, *, down=()):
    for _ in range(seconds):
        for node in nodes:
            moved = 0 if node in down else int(node.mono) * 2**30
            port = PortReading(device="mlx5_0", port="1", is_active=node not in down, received_bytes=moved)
            node.apply(PortsRead((port,)))
            node.tick()


def two_nodes(neighbours_world):
    """The job `llama` has two ranks on each. On the first, so has another job."""
    nodes = Node("a"), Node("b")
    ours = [*nodes[0].launch(2, world=4), *nodes[1].launch(2, world=4, first=2)]
    theirs = nodes[0].launch(2, world=neighbours_world, job="other")
    run(nodes, 60)
    return nodes, ours, theirs


def verdict_of_llama(nodes):
    views = (job for node in nodes for job in node.snapshot.jobs if job.key.name == "llama")
    return judge(JobEvidence.join(*(view.evidence for view in views)))


@pytest.mark.parametrize("fate", ["waits", "dies", "starts again"])
def test_a_port_that_may_have_stopped_another_job_names_no_node(fate):
    nodes, ours, theirs = two_nodes(neighbours_world=4)
    for rank in (*ours, *theirs):
        rank.wait()
    run(nodes, 5, down=nodes[:1])
    if fate != "waits":
        for rank in theirs:
            rank.exit()
    run(nodes, 5, down=nodes[:1])
    if fate == "starts again":
        nodes[0].launch(2, world=4, job="other")
    for _ in range(60):
        run(nodes, 1, down=nodes[:1])
        assert not nodes[0].scrape().value("nccl_breakdown_info", training_job="llama")
    verdict = verdict_of_llama(nodes)
    assert (verdict.status, verdict.nodes) == ("stalled", ())


@pytest.mark.parametrize(
    ("world", "waits"), [(4, False), (2, False), (2, True)], ids=["runs on", "on one node", "hangs on one node"]
)
def test_a_job_that_does_not_need_the_port_casts_no_doubt(world, waits):
    nodes, ours, theirs = two_nodes(world)
    for rank in (*ours, *theirs) if waits else ours:
        rank.wait()
    run(nodes, 30, down=nodes[:1])
    assert verdict_of_llama(nodes).nodes == ("a",)


def test_a_port_in_doubt_still_keeps_another_node_from_being_named_for_a_switch():
    nodes, ours, theirs = two_nodes(neighbours_world=4)
    for rank in (*ours, *theirs):
        rank.wait()
    run(nodes, 30, down=nodes)
    assert verdict_of_llama(nodes).nodes == ()
    assert nodes[0].scrape().value("nccl_sign_ranks", training_job="llama", sign="hardware_unseen") == 2


def test_a_job_on_one_node_does_not_take_the_port_of_one_that_spans_several():
    nodes, _, theirs = two_nodes(neighbours_world=2)
    for rank in theirs:
        rank.wait()
    run(nodes, 30, down=nodes[:1])
    [other] = (job for job in nodes[0].snapshot.jobs if job.key.name == "other")
    assert (other.is_stalled, other.verdict.nodes) == (True, ())
