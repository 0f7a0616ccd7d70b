"""When a wait is a hang: the rows of the table in docs/who-is-named.md, on one node."""

import pytest

from lab.daemon import Metrics
from lab.simulation.job import Job
from lab.simulation.schedule import Layout
from nccl_exporter.blame import Status
from nccl_exporter.events.probe import Frame, Stack, Work
from nccl_exporter.events.ranks import Activity
from nccl_exporter.live.stack_reading import awaits_input, is_in_debugger
from nccl_exporter.outputs.summary import summarise
from tests.support.ranks import ASLEEP, USER, Node

LIB, SITE = "/usr/lib/python3.11/", "/venv/lib/python3.11/site-packages/"


def under(*places, words=(), **more):
    frames = (Frame(file, function, 1) for file, function in places)
    return Stack(frames=(*frames, USER), words=words, **more)


WAIT = (LIB + "threading.py", "wait")
ON_QUEUE = under(WAIT, (LIB + "queue.py", "get"))
AT_PROMPT = under((LIB + "cmd.py", "cmdloop"), (LIB + "pdb.py", "interaction"), (LIB + "bdb.py", "trace_dispatch"))
FUTURE = WAIT, (LIB + "concurrent/futures/_base.py", "result")
SAVING = (Frame("/work/io.py", "write_data", 5), Frame(SITE + "torch/distributed/checkpoint/saver.py", "save", 1))
ELSEWHERE = Stack(frames=(Frame("/work/train.py", "main", 40),), words=("sleep",))


@pytest.mark.parametrize(
    ("stack", "call", "expected"),
    [
        (ON_QUEUE, "futex", True),
        (under(*FUTURE), "futex", True),
        (under((LIB + "selectors.py", "select"), (LIB + "asyncio/base_events.py", "_run_once")), "socket", True),
        (under((LIB + "subprocess.py", "_try_wait")), "unknown", True),
        (under((SITE + "zmq/sugar/socket.py", "recv_pyobj")), "socket", True),
        (under((SITE + "ray/_private/worker.py", "get_objects")), "futex", True),
        (under(words=("recv",)), "unknown", True),
        (under(words=("select",)), "socket", True),
        (under(words=("get",)), "futex", True),
        (under(words=("polling", "sleep")), "sleep", True),
        (under(), "input", True),
        (under(words=("select",)), "running", False),
        (under(words=("get",)), "socket", False),
        (under(WAIT), "futex", False),
        (ASLEEP, "sleep", False),
        (under(WAIT, (LIB + "queue.py", "get"), (SITE + "torch/utils/data/dataloader.py", "_get")), "futex", False),
        (under((LIB + "socket.py", "readinto"), ("/work/io.py", "save_checkpoint")), "socket", False),
        (under((LIB + "socket.py", "readinto"), ("/checkpoint/code/feed.py", "fetch")), "socket", True),
        (under(*FUTURE, thread_frames=SAVING), "futex", False),
        (under(("/work/queue.py", "get")), "futex", False),
    ],
)
def test_what_awaits_input(stack, call, expected):
    assert awaits_input(stack, call) is expected


def test_only_a_prompt_counts_as_a_debugger():
    assert is_in_debugger(AT_PROMPT)
    assert is_in_debugger(under(WAIT, (SITE + "debugpy/_vendored/pydevd/pydevd.py", "do_wait_suspend")))
    assert not is_in_debugger(Stack(frames=(USER, Frame(LIB + "bdb.py", "run", 1), Frame(LIB + "pdb.py", "main", 1))))


def stand_still(node, stack, op="broadcast", timeout=600, rank=0):
    for each in node.ranks:
        each.pause(stack) if each.number == rank else each.wait(op=op, timeout=timeout)


def go_on(node):
    for rank in node.ranks:
        rank.resume()
    node.tick(5)


def seconds_until_named(node, most=4000):
    for seconds in range(1, most):
        node.tick()
        if node.suspects():
            return seconds
    return None


@pytest.fixture
def node():
    node = Node()
    node.launch()
    node.tick(5)
    return node


@pytest.mark.parametrize(
    ("stack", "op", "timeout", "seconds"),
    [
        (AT_PROMPT, "all_reduce", 600, None),
        (ON_QUEUE, "broadcast", 3600, 1800),
        (ON_QUEUE, "scatter", 1800, 120),
        (ON_QUEUE, "broadcast", 100, 50),
        (ON_QUEUE, "all_reduce", 86400, 11),
        (ASLEEP, "broadcast", 86400, 11),
    ],
)
def test_the_rank_is_named_at_the_time_of_its_row(node, stack, op, timeout, seconds):
    stand_still(node, stack, op, timeout)
    assert seconds_until_named(node, 2000) == seconds


@pytest.mark.parametrize(
    ("stack", "verdict"),
    [(AT_PROMPT, "paused in a debugger on rank 0"), (ON_QUEUE, "paused until input comes to rank 0")],
)
def test_an_excused_job_is_paused_and_no_incident(node, stack, verdict):
    stand_still(node, stack)
    node.tick(60)
    [job] = summarise(node.snapshot).jobs
    assert (node.job.verdict.status, job.verdict, job.stalled, node.incidents) == (Status.PAUSED, verdict, False, [])
    assert node.scrape().value("nccl_excused_seconds", rank="0") == 60


def test_a_process_that_gdb_holds_is_in_a_debugger(node):
    stand_still(node, ASLEEP, "all_reduce")
    node.ranks[0].run_state, node.ranks[0].silent = "t", True
    node.tick(60)
    assert node.job.verdict.excuse == "debugger"


def test_a_wait_that_has_ended_before_may_take_twice_as_long_but_only_at_its_line(node):
    stand_still(node, ASLEEP, "all_reduce")
    node.tick(100)
    go_on(node)
    stand_still(node, ASLEEP, "all_reduce")
    assert seconds_until_named(node) == 200
    node = Node()
    node.launch()
    node.tick(5)
    stand_still(node, ASLEEP, "all_reduce")
    node.tick(100)
    go_on(node)
    stand_still(node, ELSEWHERE, "all_reduce")
    assert seconds_until_named(node) == 11


def test_a_usual_wait_is_a_hang_at_half_the_timeout(node):
    stand_still(node, ASLEEP, "all_reduce")
    node.tick(250)
    go_on(node)
    stand_still(node, ASLEEP, "all_reduce")
    assert seconds_until_named(node) == 300


def test_the_excuse_outlasts_the_wait_by_a_moment_only(node):
    stand_still(node, ON_QUEUE, timeout=86400)
    node.tick(300)
    node.ranks[0].pause(ELSEWHERE)
    assert seconds_until_named(node) == 25


def test_a_rank_that_hangs_beside_an_idle_feeder_is_named_alone(node):
    stand_still(node, ON_QUEUE, timeout=86400)
    node.ranks[2].pending = ()
    node.ranks[2].pause(ASLEEP)
    assert (seconds_until_named(node), node.suspects()) == (11, (2,))


def test_a_rank_that_awaits_input_is_not_named_while_another_is_out_of_sight():
    node = Node()
    node.launch(4, world=8)
    node.tick(5)
    stand_still(node, under(words=("polling", "sleep")), "all_reduce")
    node.tick(30)
    assert (node.job.is_stalled, node.suspects()) == (True, ())


def test_a_read_of_a_pipe_is_known_not_to_be_communication(node):
    stand_still(node, under())
    node.ranks[0].activity = Activity(work=Work(cpu_seconds=0, io_bytes=0), main_switches=1, main_call="input")
    node.tick(30)
    assert (node.states()[0], node.job.verdict.excuse) == ("stuck", "input")


def test_the_line_is_that_of_the_thread_which_the_rank_waits_for(node):
    stand_still(node, under(*FUTURE, thread_frames=SAVING), "gather")
    node.tick(15)
    assert (node.suspects(), node.job.ranks[0].line) == ((0,), "io.py:5 in write_data (in a thread that it waits for)")


def test_a_pause_after_steady_progress_is_an_interruption_and_a_long_step_is_not(node):
    def interrupted():
        return node.scrape().value("nccl_job_interrupted_info")

    for _ in range(3):
        stand_still(node, ASLEEP)
        node.tick(30)
        go_on(node)
    assert not interrupted()
    node.tick(20)
    stand_still(node, ASLEEP)
    node.tick(30)
    go_on(node)
    assert interrupted()
    node.tick(135)
    assert not interrupted()


@pytest.mark.parametrize(("timeout", "exported"), [(180, 180), (86400, None)])
def test_ranks_that_make_a_group_at_start_up_take_the_default_groups_timeout_only_if_it_is_short(timeout, exported):
    job = Job(Layout(dp=4), timeout=timeout)
    job.halt_unseen(3, others="unseen")
    job.run(30)
    assert Metrics(job.nodes[0].scrape()).value("nccl_unsure_wait_timeout_seconds") == exported
