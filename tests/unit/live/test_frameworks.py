"""What frameworks do to a job's signs of work, its steps, its visibility and its record."""

import pytest
from msgspec.structs import replace

from lab import log_lines
from nccl_exporter.events.base import CollectorHealth
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.probe import Frame, Stack, Work
from nccl_exporter.events.ranks import Activity, LoaderSeen, UnnumberedSeen
from nccl_exporter.live.stack_reading import blocked_on
from nccl_exporter.outputs.summary import summarise
from nccl_exporter.state.signs import Signs
from nccl_probe.probe_parts.traffic import Traffic
from tests.support.ranks import USER, Node

FILE = (1, 1)


def looks_busy(*connections):
    """Each connection gives its bytes and segments in a second. Returns the verdict of each later second."""
    signs, traffic, totals, verdicts = Signs(), Traffic(), [(0, 0)] * len(connections), []
    for second in range(1, 120):
        moves = [connection(second) for connection in connections]
        totals = [(a + c, b + d) for (a, b), (c, d) in zip(totals, moves, strict=True)]
        moved = traffic.total({key: (size, 0, 0, segments) for key, (size, segments) in enumerate(totals)})
        signs.add_work(second, Work(cpu_seconds=0, io_bytes=0, socket_bytes=moved), by_probe=True)
        verdicts.append(signs.working(second))
    return set(verdicts[20:])


@pytest.mark.parametrize(
    ("connections", "is_busy"),
    [
        pytest.param([lambda _: (40_000, 28)], True, id="a slow upload"),
        pytest.param([lambda at: (8 << 20, 6000) if at % 6 == 0 else (0, 0)], True, id="large parts"),
        pytest.param([lambda _: (0, 0)], False, id="a dead socket"),
        pytest.param([lambda _: (200, 4)] * 2000, False, id="keep-alives from every rank"),
        pytest.param([lambda _: (80_000, 2000)], False, id="a peer that polls the store"),
        pytest.param([lambda at: (200_000, 140) if at % 10 == 0 else (0, 0)], False, id="a logger's reports"),
    ],
)
def test_only_a_steady_transfer_is_work(connections, is_busy):
    assert looks_busy(*connections) == {is_busy}


@pytest.mark.parametrize(("wakings", "returns", "is_busy"), [(50, 0, True), (0, 0, False), (1, 1, False)])
def test_one_long_write_is_work_while_the_server_takes_its_parts(wakings, returns, is_busy):
    signs, work = Signs(), Work(cpu_seconds=0, io_bytes=0)
    for at in range(1, 20):
        signs.add_activity(
            at, Activity(work=work, main_switches=at * wakings, main_call="file", main_io_calls=at * returns)
        )
        signs.add_work(at, work, by_probe=False)
    assert signs.working(19) is is_busy


@pytest.mark.parametrize(
    ("seen", "line"),
    [
        ({"frames": (Frame("/work/data.py", "__getitem__", 8),)}, "data.py:8 in __getitem__ (in a DataLoader worker)"),
        ({"has_died": True}, "train.py:17 in main (a DataLoader worker has died)"),
        ({}, "train.py:17 in main"),
    ],
)
def test_a_rank_that_waits_for_its_loader_shows_the_worker(seen, line):
    node = Node()
    waiter, culprit = node.launch(2)
    node.tick(5)
    waiter.wait()
    culprit.pause(
        Stack(frames=(Frame("/x/torch/utils/data/dataloader.py", "_try_get_data", 1), USER), words=("sleep",))
    )
    node.tick(12)
    assert [request.key for request in node.snapshot.stack_requests if request.of_workers] == [culprit.process.key]
    node.apply(LoaderSeen(key=culprit.process.key, **seen))
    node.tick()
    assert (node.suspects(), node.job.ranks[1].line) == ((1,), line)


def bar(step, total, title="", end=""):
    return f"\r{title}{100 * step // total:3}%|##| {step}/{total} [00:04<00:06,  1.00it/s{end}]\n"


def log(node, *lines):
    """Returns the exported step after each line."""
    steps = []
    for line in lines:
        node.apply(CollectorHealth("stacks", True), LogRead("/job.log", FILE, tuple(log_lines.scan(line))))
        node.tick()
        steps.append(node.scrape().value("nccl_training_step"))
    return steps


LOSS = "{'loss': 0.5, 'epoch': 1.0}\n"


@pytest.mark.parametrize("total", [6, 600])
@pytest.mark.parametrize("report", [LOSS, "{'train_runtime': 9.5, 'epoch': 1.0}\n"])
def test_trainers_last_evaluation_leaves_the_step_alone(report, total):
    assert log(Node(), bar(19, 20), bar(20, 20), report, bar(0, total), bar(6, total)) == [19, 20, 20, 20, 20]


def test_a_training_takes_over_from_the_datas_preparation_and_from_an_earlier_training():
    assert log(Node(), bar(90, 90), bar(1, 20), LOSS, bar(20, 20), bar(2, 30), LOSS, bar(3, 30))[1:] == [
        1,
        1,
        20,
        20,
        20,
        3,
    ]


def test_lightnings_steps_count_on_across_epochs():
    node = Node()
    places = [(2, 9), (2, 10), (2, 0), (3, 0), (3, 1)]
    assert log(node, *(bar(step, 10, f"Epoch {epoch}: ", ", v_num=0") for epoch, step in places)) == [
        29,
        30,
        30,
        30,
        31,
    ]
    assert node.scrape().value("nccl_training_target_step") == 40


def blindness(node):
    reasons = node.scrape().by("reason", "nccl_job_unwatched_info")
    assert [bool(job.cannot_page) for job in summarise(node.snapshot).jobs] == [bool(reasons)]
    return next(iter(reasons), None)


def test_a_job_with_no_probe_says_why_it_cannot_be_watched_until_its_steps_show():
    node = Node()
    ranks = node.launch(2, probe=False)
    node.tick(5)
    assert blindness(node) is None
    node.tick(15)
    assert blindness(node) == "no_log"
    for rank in ranks:
        rank.process = replace(rank.process, logs=(FILE,))
    node.tick()
    log(node, "Epoch 0/0  ━━━━━━━━━━ 20/20 0:00:04 • 0:00:00 5.00it/s\n")
    assert (blindness(node), node.states()) == ("no_steps", ["starting"] * 2)
    log(node, log_lines.steps(1, 2))
    assert blindness(node) is None
    node.apply(CollectorHealth("stacks", False))
    node.tick()
    assert blindness(node) == "no_stacks"


def test_ranks_that_cannot_be_numbered_are_a_job_that_cannot_be_watched_while_they_live():
    node = Node()
    node.apply(UnnumberedSeen(tuple(replace(rank.process, env={}) for rank in Node().launch(2, probe=False))))
    node.tick()
    assert blindness(node) == "no_rank_numbers"
    node.apply(UnnumberedSeen(()))
    node.tick()
    assert node.snapshot.jobs == ()


def test_a_log_alone_cannot_be_watched_until_its_job_is_over():
    node = Node()
    log(node, log_lines.steps(1, 2))
    assert blindness(node) == "no_ranks"
    log(node, log_lines.timeout(1))
    assert blindness(node) is None


@pytest.mark.parametrize("victim_moves_first", [False, True])
def test_cancelling_a_stalled_job_does_not_rewrite_its_record(victim_moves_first):
    node = Node()
    victim, first, second, *others = ranks = node.launch(5)
    node.tick(5)
    for rank in (victim, *others):
        rank.wait()
    first.pause(), second.pause()
    node.tick(20)
    if victim_moves_first:
        victim.pause()
        victim.pending = ()
        node.tick(10)
    for rank in (first, second, victim, *others):
        rank.exit()
        node.tick(3)
    opened, closed = node.incidents
    assert (closed.job.verdict.stall_cause, closed.job.verdict.suspects, closed.outcome) == ("stuck", (1, 2), "ended")
    assert (opened.job.verdict.suspects, len(closed.job.ranks)) == ((1, 2), len(ranks))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("words", "call", "expected"),
    [(("recv",), "socket", "elsewhere"), ((), "socket", "unsure"), (("recv",), "futex", "unsure")],
)
def test_a_socket_of_the_jobs_own_is_told_from_the_store_and_the_backend(backend, words, call, expected):
    stack = Stack(frames=(Frame("train.py", "main", 9),), words=words)
    assert blocked_on(stack, backend=backend, main_call=call, gpu_utilization=None, nothing_pending=True) == expected
