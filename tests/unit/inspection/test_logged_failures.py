"""Failures in the nodes' logs, as evidence about the live job."""

import itertools

import pytest

from lab.log_lines import OOM, REMOTE_ERROR, failed, raised, read, scan, timeouts
from lab.simulation.inspected import answers, whole
from lab.simulation.node import Node
from nccl_exporter.blame import Status
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.schedulers import Pod, PodsSeen
from nccl_exporter.inspection.formats import UnseenNode
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.state.job_log import JobLog
from tests.support.inspected import running, stalled

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
BEGUN = "n:7:7 [0] NCCL INFO Using network IB\n"
# The rules cannot tell a victim's line from a fault that names no rank. A node's evidence can.
LINES = {
    "exception": lambda rank: raised("ValueError: bad sample", rank),
    "exception with no rank": lambda _: raised("ValueError: bad sample"),
    "lost peer": lambda rank: raised(f"torch.distributed.DistBackendError: NCCL error\n{REMOTE_ERROR}", rank),
    "abort": lambda rank: failed(rank % 8, -6, rank=rank),
    "exit code": lambda rank: failed(rank % 8, 1, rank=rank),
    "sigterm": lambda rank: failed(rank % 8, -15, rank=rank),
    "out of memory": lambda rank: raised(OOM, rank),
    "timeout": lambda rank: timeouts(rank, rank + 1),
}


def verdict_on(*logs, unseen=()):
    """Each log is a node's, with the time at which it was written."""
    nodes = [Node(f"node-{number}") for number in range(len(logs))]
    for node, (text, time) in zip(nodes, logs, strict=True):
        pod = Pod(node.name[-1] * 8, "research", node.name, "llama")
        path = f"/var/log/pods/research_{pod.name}_{pod.uid}/main/0.log"
        node.observe([PodsSeen((pod,)), LogRead(path, (1, 1), tuple(scan(BEGUN + text)))], time)
        node.observe([], 1700)
    [job] = jobs_of(answers(nodes), unseen, 0)
    return job.verdict


@pytest.mark.parametrize("gap", [2, 20, 600])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(LINES, 2)))
def test_symptoms_and_faults_with_no_rank_weigh_as_they_do_in_analyze(first, second, gap):
    logs, log = [(LINES[first](1), 1000), (LINES[second](9), 1000 + gap)], JobLog()
    for number, (text, time) in enumerate(logs):
        read(BEGUN + text, f"{number}.log", log, at=time)
    live, analyzed = verdict_on(*logs), analyse(log, ()).verdict
    assert live.cause is analyzed.cause
    assert set(live.suspects) <= set(analyzed.suspects)


def test_a_node_that_does_not_answer_may_hold_an_earlier_fault():
    crashed = raised("ValueError: bad sample", 1), 1000
    assert verdict_on(crashed).suspects == (1,)
    assert verdict_on(crashed, unseen=[UnseenNode("node-9", "down")]).suspects == ()


def test_a_rank_is_not_named_if_another_node_had_the_same_fault_as_early():
    named, unnamed = raised("ValueError: bad sample", 1), raised("ValueError: bad sample")
    assert verdict_on((named, 1000), (unnamed, 1002)).suspects == ()
    assert verdict_on((named, 1000), (unnamed, 1020)).suspects == (1,)
    assert verdict_on((named, 1000), (raised("ValueError: bad sample", 9), 1002)).suspects == ()


def log_on(job, rank, text):
    node = job.workers[rank].node
    for event in scan(text):
        node.observe([job.logged(node, event)], job.now)


@pytest.mark.parametrize(("error", "cause", "fault"), [(OOM, "cuda_oom", "job"), (ECC, "gpu_fault", "infrastructure")])
def test_a_rank_that_logs_a_fault_and_then_hangs_gives_the_stall_its_cause(error, cause, fault):
    job = stalled(lambda job: (log_on(job, 5, raised(error, 5)), job.halt(5)))
    verdict = whole(job).verdict
    assert (verdict.status, verdict.suspects, verdict.cause, verdict.fault) == (Status.STALLED, (5,), cause, fault)
    assert f'fault="{fault}"' in job.nodes[1].scrape()


def test_another_ranks_logged_error_does_not_move_the_blame_for_a_stall():
    verdict = whole(stalled(lambda job: (log_on(job, 6, raised(OOM, 6)), job.halt(5)))).verdict
    assert (verdict.suspects, verdict.cause) == ((5,), "collective_timeout")


@pytest.mark.parametrize(
    ("strike", "status", "cause"),
    [(lambda job: job.halt(5), Status.STALLED, "collective_timeout"), (lambda job: job.halt_unseen(None, others="busy"), Status.PAUSED, "none")],
)  # fmt: skip
def test_an_error_that_every_rank_survived_is_no_cause(strike, status, cause):
    job = running()
    log_on(job, 5, raised("ValueError: caught", 5))
    job.run(35)
    strike(job)
    job.run(15)
    assert (whole(job).status, whole(job).verdict.cause) == (status, cause)


@pytest.mark.parametrize("text", [failed(1, -9, rank=1), raised("ValueError: bad sample", 1), raised(ECC, 1)])
def test_a_rank_that_was_waiting_is_not_named_for_the_fault_that_it_later_dies_of(text):
    job = stalled(lambda job: job.hang_gpu(5))
    job.run(60)
    log_on(job, 1, text)
    job.kill(1)
    job.run(5)
    assert (whole(job).verdict.suspects, whole(job).verdict.cause) == ((), "collective_timeout")


def test_a_logged_fault_settles_which_of_two_close_exits_was_first():
    def strike(job):
        log_on(job, 5, raised(OOM, 5))
        job.kill(5, exit_code=1)
        job.kill(1, after=1, exit_code=1)

    verdict = whole(stalled(strike)).verdict
    assert (verdict.status, verdict.suspects, verdict.cause) == (Status.STALLED, (5,), "cuda_oom")
