"""Loops with a sleep in them. Each is only read, never run. It needs nothing but the probe, so any Python can check it."""

import dis
import time

from nccl_probe.probe_parts.words import words_at


def until_ready(ready):
    while not ready():
        time.sleep(1)


def until_ready_or_late(store, deadline):
    while not store.check(["index"]) and time.monotonic() < deadline:
        print("waiting")
        time.sleep(1)


def with_a_break(ready):
    while True:
        if ready():
            break
        time.sleep(1)


def with_a_return(ready):
    for _ in range(600):
        if ready():
            return
        time.sleep(1)


def until_enough(count, world):
    while count() < world:
        time.sleep(1)


def until_there_is_one(fetch):
    while fetch() is None:
        time.sleep(1)


def by_a_variable(fetch):
    status = ""
    while status != "done":
        time.sleep(1)
        status = fetch()


def for_ever():
    while True:
        print("stuck")
        time.sleep(1)


def for_a_time(deadline):
    while time.time() < deadline:
        time.sleep(1)


def while_its_own_work_lasts(upload):
    while upload.is_running():
        time.sleep(1)


def for_its_own_thread(event):
    while not event.is_set():
        time.sleep(1)


def in_one_step_of_training(dist, steps):
    for _ in steps:
        if dist.get_rank() == 1:
            time.sleep(9999)
        dist.barrier()


def in_one_step_until_done(dist, done, rank):
    while not done():
        if rank == 1:
            time.sleep(9999)
        dist.barrier()


POLL = (until_ready, until_ready_or_late, with_a_break, with_a_return, until_enough, until_there_is_one, by_a_variable)
ONLY_SLEEP = (
    for_ever,
    for_a_time,
    while_its_own_work_lasts,
    for_its_own_thread,
    in_one_step_of_training,
    in_one_step_until_done,
)


def words_of_sleep(function):
    instructions = list(dis.get_instructions(function))
    loaded_at = next(each.offset for each in instructions if each.argval == "sleep")
    call = next(each for each in instructions if each.offset > loaded_at and each.opname.startswith("CALL"))
    return words_at(function.__code__, call.offset)
