"""Ranks with nothing pending whose GPU works, and ranks that have yet to begin."""

import json

import pytest
from msgspec.structs import replace

from lab.simulation.job import Job
from lab.simulation.schedule import Layout
from nccl_exporter.blame import Sign
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.gpus import GpuReading, GpusRead
from nccl_exporter.events.logs import Cause, Fault, Link, Role, Severity
from nccl_exporter.events.probe import Frame, Stack
from nccl_exporter.events.ranks import StackTaken
from nccl_exporter.outputs.incidents import incident_line
from nccl_exporter.outputs.summary import summarise
from tests.support.ranks import ASLEEP, C10D, IN_COLLECTIVE, IN_SOME_CALL, USER, Node

JOINING = Frame("/usr/lib/python3.11/threading.py", "_wait_for_tstate_lock", 1132)


def pause_on_gpus(stack, *, visitors=(), readings=15):
    """Ranks 0 to 2 wait, and rank 3 has nothing pending. Every GPU reads as fully busy."""
    node = Node()
    *others, last = ranks = node.launch(4, backend="nccl")
    gpus = [
        GpuReading(index=n, uuid=f"GPU-{n}", utilization=1, pids=(each.process.pid,)) for n, each in enumerate(ranks)
    ]
    gpus[3] = replace(gpus[3], pids=(*gpus[3].pids, *visitors))
    node.apply(GpusRead(tuple(gpus)))
    node.tick(5)
    for rank in others:
        rank.wait()
    last.pause(stack)
    for second in range(15):
        node.apply(*[GpusRead(tuple(gpus))] * (second < readings))
        node.tick()
    return node


@pytest.mark.parametrize("stack", [IN_SOME_CALL, ASLEEP, replace(IN_SOME_CALL, interpreting=True)])
def test_a_rank_whose_gpu_works_is_busy_whatever_its_host_does(stack):
    node = pause_on_gpus(stack)
    assert (node.states()[3], node.suspects(), node.job.verdict.stall_cause) == ("busy", (3,), "busy")


@pytest.mark.parametrize("options", [{"visitors": (999,)}, {"readings": 1}], ids=["another's work", "an old reading"])
def test_work_that_may_not_be_its_own_does_not_make_a_sleeping_rank_busy(options):
    assert pause_on_gpus(ASLEEP, **options).states()[3] == "stuck"


def test_ranks_that_all_compute_unrecorded_are_no_stall():
    job = Job(Layout(dp=4), per_node=4)
    job.run(20)
    job.halt_unseen(None, others="computing")
    job.run(200)
    [view] = job.nodes[0].snapshot.jobs
    assert (view.is_stalled, {rank.state for rank in view.ranks}) == (False, {"busy"})


def spy(node, stacks):
    for _ in range(100):
        node.tick()
        for request in node.snapshot.stack_requests:
            node.apply(StackTaken(key=request.key, at=node.mono, stack=stacks[request.pid - 100]))
            yield request.pid - 100


def test_without_a_record_a_rank_that_misses_the_rendezvous_is_found_by_py_spy():
    node = Node()
    node.launch(3, probe=False, backend="")
    in_rendezvous = Stack(frames=(Frame(C10D, "init_process_group", 1700), USER), blocked=True)
    looks = list(spy(node, [in_rendezvous, ASLEEP, in_rendezvous]))
    assert (node.suspects(), node.job.verdict.stall_cause, set(node.states())) == ((1,), "starting", {"starting"})
    assert looks.count(1) == 6
    assert summarise(node.snapshot).jobs[0].verdict.endswith("rank 1 has not joined the others at train.py:17 in main")


def test_ranks_with_no_probe_that_have_their_group_may_be_training_and_are_looked_at_once():
    node = Node()
    node.launch(3, probe=False, backend="nccl")
    in_collective = Stack(frames=(Frame(C10D, "all_reduce", 3252), USER), blocked=True)
    assert sorted(spy(node, [in_collective, ASLEEP, in_collective])) == [0, 1, 2]
    assert not node.job.evidence.has_signs


def test_the_incident_record_shows_each_sides_call():
    node = Node()
    ranks = node.launch(3)
    node.tick(5)
    for rank, op in zip(ranks, ("all_reduce", "broadcast", "all_reduce"), strict=True):
        rank.wait(op=op, shape="4 Float")
        rank.pending = (replace(rank.pending[0], frames=(Frame("/app/train.py", op, 9),)),)
    node.tick(20)
    assert json.loads(incident_line(node.incidents[0], "a"))["evidence"][-2:] == [
        "ranks 0,2 called all_reduce (4 Float), number 6 of group 0, at train.py:9 in all_reduce",
        "rank 1 called broadcast (4 Float), number 6 of group 0, at train.py:9 in broadcast",
    ]


def test_the_ends_of_failed_transfers_are_exported_up_to_a_limit():
    node = Node()
    common = {"cause": Cause.NETWORK_ERROR, "role": Role.WITNESS, "severity": Severity.ERROR, "from_trainer": True}
    faults = [
        Fault(summary=str(n), link=Link(f"192.0.2.{n}", "mlx5_0"), time=node.now.wall, **common) for n in range(9)
    ]
    node.apply(LogRead("/logs/job.out", (1, 1), tuple(faults)))
    node.tick()
    assert list(node.scrape().by("peer", "nccl_failed_link_timestamp_seconds")) == [f"192.0.2.{n}" for n in range(4)]


@pytest.mark.parametrize(
    ("stack", "spins"), [(IN_SOME_CALL, True), (ASLEEP, False), (Stack(frames=(JOINING, USER)), False)]
)
def test_a_gpu_that_another_thread_may_be_feeding_is_not_spinning(stack, spins):
    assert (Sign.SPINNING in pause_on_gpus(stack).job.ranks[3].signs) == spins


@pytest.mark.parametrize(
    ("stack", "cause"), [(IN_COLLECTIVE, "cycle"), (replace(IN_SOME_CALL, blocked=True), "unknown")]
)
def test_a_wait_in_a_background_thread_closes_no_cycle(stack, cause):
    node = Node()
    ranks = node.launch(2)
    for rank in ranks:
        rank.groups["checkpoint"] = (0, 0)
    node.tick(5)
    ranks[0].wait("checkpoint", stack=stack)
    ranks[1].wait("0")
    node.tick(20)
    assert node.job.verdict.stall_cause == cause
