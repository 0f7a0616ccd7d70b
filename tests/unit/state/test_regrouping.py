"""Processes that make a new default group, and those that are left out of it, on one node and across two."""

from msgspec.structs import replace

from lab.simulation.replay import ask, input_series
from nccl_exporter.events.ranks import Proof
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.wire import decode_node
from nccl_exporter.outputs.evidence import Evidence
from tests.support.ranks import Node


def regroup(ranks, size):
    for number, rank in enumerate(ranks):
        rank.join(number, size)


def test_a_rank_that_a_shrink_leaves_out_is_parked_at_once():
    node = Node()
    *kept, parked = node.launch()
    node.tick(30)
    parked.pause()
    regroup(kept, 3)
    node.tick(30)
    kept[2].pause()
    kept[0].wait()
    kept[1].wait()
    node.tick(15)
    assert (node.states(), node.suspects(), node.job.evidence.world_size) == (["waiting", "waiting", "stuck"], (2,), 3)


def test_a_rank_that_has_yet_to_follow_the_others_into_their_new_group_is_still_shown():
    node = Node()
    *early, late = node.launch()
    node.tick(30)
    regroup(early, 4)
    for rank in (*early, late):
        rank.pause()
    node.tick(15)
    assert node.states() == ["starting", "starting", "starting", "stuck"]


def test_a_whole_node_of_parked_processes_or_spares_is_set_aside_by_inspect_and_the_rules():
    nodes = working, left_out, spare = [Node(name) for name in "abc"]
    for node in nodes:
        node.mono, node.wall_offset = 0.0, 0.0
        node.restart()
    kept, parked = working.launch(2, world=4), left_out.launch(2, world=4, first=2)
    for rank in spare.launch(2, world=6, first=4, probe=False):
        rank.process = replace(rank.process, proof=Proof.LAUNCHED)
    scrapes = {}

    def run(seconds):
        for node in nodes * seconds:
            node.tick()
            series = {(each.name, tuple(each.labels.items())): each.value for each in node.scrape().samples}
            scrapes.setdefault(node.state.node, {})[int(node.mono)] = series

    run(30)
    regroup(kept, 2)
    for rank in parked:
        rank.pause()
    run(30)
    [job] = jobs_of([decode_node(Evidence(node.snapshot).encode(60)) for node in nodes], (), 60)
    assert (job.status, list(job.ranks), job.evidence.unseen) == ("running", [0, 1], 0)
    questions = {
        "aside": "nccl_node:superseded:info",
        "size": "nccl_job:world_size:max",
        "shared": "nccl_job:mixed_worlds:info",
    }
    answers = [
        (labels["question"], labels.get("node"), value)
        for labels, value in ask(list(input_series(scrapes)), questions, 60)
    ]
    assert sorted(answers) == [("aside", "b", 1), ("aside", "c", 1), ("size", None, 2)]


def test_two_launchers_with_one_stock_run_id_are_two_jobs_and_a_restart_is_one():
    def launch(node, port, parent):
        env = {"NCCL_EXPORTER_JOB": "", "TORCHELASTIC_RUN_ID": "1", "MASTER_ADDR": "head", "MASTER_PORT": port}
        node.launch(2, env=env, parent=parent)
        node.tick(2)
        return [job.key.name for job in node.snapshot.jobs]

    node = Node()
    assert launch(node, "29500", 7) == launch(node, "29501", 7) == ["1/head"]
    assert launch(node, "29600", 8) == ["1/head", "1/head/head:29600"]


def test_no_rank_of_a_job_with_one_group_is_parked_because_another_probe_started_late():
    node = Node()
    *waiters, late = node.launch()
    node.tick(2)
    late.joined = node.mono + 1
    late.pause()
    for rank in waiters:
        rank.wait()
    node.tick(15)
    assert (node.states(), node.suspects()) == (["waiting", "waiting", "waiting", "stuck"], (3,))
