import os
import threading

import pytest

from nccl_probe.probe_parts.host import Host

FUNCTIONAL = "/site-packages/torch/distributed/_functional_collectives.py"
DISPATCHER = "/site-packages/torch/_ops.py"


def defined_in(file, body):
    return eval(compile(f"lambda inner, work, lock: {body}", file, "eval"))


@pytest.mark.parametrize(
    ("outer_file", "inner_file", "call", "words", "communicating"),
    [
        ("train.py", "train.py", "work.wait()", ["wait"], True),
        ("train.py", "train.py", "lock.acquire()", ["acquire"], False),
        (FUNCTIONAL, DISPATCHER, "lock.acquire()", ["acquire"], True),
        ("train.py", DISPATCHER, "lock.acquire()", ["acquire"], False),
    ],
)
def test_a_bare_wait_and_a_functional_collective_are_communication(outer_file, inner_file, call, words, communicating):
    lock = threading.Lock()
    lock.acquire()
    work = type("Work", (), {"wait": lock.acquire})()
    outer, inner = defined_in(outer_file, "inner(None, work, lock)"), defined_in(inner_file, call)
    thread = threading.Thread(target=outer, args=(inner, work, lock))
    thread.start()
    host = Host(thread.ident)
    while not ((stack := host.describe(1000.0)[0])["words"] and stack["frames"][0][0] == inner_file):
        os.sched_yield()
    seen = stack["words"], host.held_up(in_flight=False)
    lock.release()
    thread.join()
    assert seen == (words, communicating)
