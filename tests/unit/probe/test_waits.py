"""What the probe reads from real threads that stand still."""

import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from nccl_probe.probe_parts.host import Host
from nccl_probe.probe_parts.waits import PastWaits
from tests.unit.probe.polling_loops import ONLY_SLEEP, POLL, words_of_sleep

released = threading.Event()
dist = SimpleNamespace(broadcast=id, all_reduce=id)


@contextmanager
def standing_in(target, function, release=lambda: None):
    """The host, and its stack, once a thread that runs `target` has come to `function`."""
    released.clear()
    thread = threading.Thread(target=target)
    thread.start()
    host, seen = Host(thread.ident), []
    host._trainer.choose = lambda tops: None
    try:
        while len(seen) < 20 or any(stack["frames"] != seen[-1]["frames"] for stack in seen[-20:]):
            time.sleep(0.001)
            stack = host.describe(1000.0)[0]
            seen += [stack] if stack["frames"][0][1] == function else []
        yield host, seen[-1]
    finally:
        released.set()
        release()
        thread.join()


def polls():
    while not os.path.exists("/" if released.is_set() else "/no such file"):
        time.sleep(0.1)


def sleeps():
    while not released.is_set():
        time.sleep(0.1)


@pytest.mark.parametrize(("target", "words"), [(polls, ["polling", "sleep"]), (sleeps, ["sleep"])])
def test_a_sleep_polls_in_a_loop_that_looks_for_a_file(target, words):
    with standing_in(target, target.__name__) as (_, stack):
        assert stack["words"] == words


@pytest.mark.parametrize("loop", [*POLL, *ONLY_SLEEP])
def test_a_sleep_polls_in_a_loop_that_asks_a_helper_until_the_answer_comes(loop):
    assert words_of_sleep(loop) == (["polling", "sleep"] if loop in POLL else ["sleep"])


def test_a_queue_with_no_python_frames_shows_by_its_call():
    requests = queue.SimpleQueue()

    def serve():
        requests.get()

    with standing_in(serve, "serve", lambda: requests.put(1)) as (_, stack):
        assert stack["words"] == ["get"]


def test_of_several_threads_the_one_that_runs_the_awaited_future_is_shown():
    def train():
        with ThreadPoolExecutor() as pool:
            pool.submit(polls)
            pool.submit(sleeps).result()

    with standing_in(train, "wait") as (_, stack):
        assert stack["thread_frames"][0][1] == "sleeps"


def test_a_joined_thread_is_shown():
    def train():
        saver = threading.Thread(target=sleeps)
        saver.start()
        saver.join()

    top = "_wait_for_tstate_lock" if hasattr(threading.Thread, "_wait_for_tstate_lock") else "join"
    with standing_in(train, top) as (_, stack):
        assert stack["thread_frames"][0][1] == "sleeps"


def test_a_rank_feeds_only_if_its_code_hands_the_input_on():
    requests = queue.Queue()

    def serve():
        dist.broadcast(requests.get())

    def train():
        dist.all_reduce(requests.get())

    for target, feeds in ((serve, True), (train, False)):
        with standing_in(target, "wait", lambda: requests.put(1)) as (host, _):
            assert host.feeds() is feeds


def test_each_line_has_its_own_longest_wait_and_only_once_the_pause_has_ended():
    past, load, save = PastWaits(), [("/work/train.py", 5)], [("/work/train.py", 9)]
    looks = [past.look(load if now <= 140 else save, 100, now) for now in range(103, 151)]
    assert (looks[37], looks[-1]) == ((40, 0), (10, 0))
    past.end_pause()
    assert past.look([("/usr/lib/python3.11/queue.py", 1), *load], 200, 203) == (3, 40)
    assert past.look(save, 200, 204) == (1, 10)
