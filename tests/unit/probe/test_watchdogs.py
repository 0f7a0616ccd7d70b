"""nccl2's watchdog threads, in a folder that stands for /proc/self."""

import struct

import pytest

from nccl_probe.probe_parts import procfs, watchdogs

FIRST, SECOND = 0x7F00_0000_1000, 0x7F00_0000_2000


class Process:
    def __init__(self, folder, monkeypatch):
        self.folder, self.now = folder, 100.0
        (folder / "mem").write_bytes(bytes(0x4000))
        monkeypatch.setattr(procfs, "FUTEX", "202")
        monkeypatch.setattr(watchdogs, "time", lambda: 1e9 + self.now)

    def write(self, address, *words):
        with open(self.folder / "mem", "r+b") as memory:
            memory.seek(address)
            memory.write(struct.pack(f"{len(words)}q", *words))

    def add_thread(self, number, variable, deadline_address):
        (self.folder / f"task/{number}").mkdir(parents=True)
        call = f"202 {variable:#x} 0x189 0x0 {deadline_address:#x} 0x0 0xffffffff 0x3f00 0x7f1aa02a3f16"
        (self.folder / f"task/{number}/syscall").write_text(call)

    def rest_until(self, deadline, address=0x3000):
        self.write(address, int(1e9 + deadline), round(deadline % 1 * 1e9))


@pytest.fixture
def process(tmp_path, monkeypatch):
    return Process(tmp_path, monkeypatch)


@pytest.fixture
def watchdog(process):
    process.write(0x1000 - 440, FIRST)
    process.add_thread(1, 0x1000, 0x3000)
    return watchdogs.find_watchdogs({FIRST}, str(process.folder))[FIRST]


def test_each_group_gets_the_thread_that_rests_nearest_to_its_communicator(process):
    for number, (communicator, variable) in enumerate(((FIRST, 0x1000), (SECOND, 0x1200))):
        process.write(variable - 440, communicator)
        process.add_thread(number, variable, 0x3000 + 16 * number)
        process.rest_until(100.25 + number / 2, 0x3000 + 16 * number)
    process.add_thread(2, 0x1400, 0x3020)  # It only happens to lie near.
    process.add_thread(3, 0x2800, 0x0)
    found = watchdogs.find_watchdogs({FIRST, SECOND, 0x7F00_0000_3000}, str(process.folder))
    for each in found.values():
        each.look(False, process.now)
    assert {communicator: each.due for communicator, each in found.items()} == {FIRST: 100.25, SECOND: 100.75}


def test_only_a_look_just_after_a_round_counts_towards_the_share(process, watchdog):
    for lateness, is_busy in ((0.01, True), (0.01, True), (0.01, False), (0.5, True), (0.01, False), (0.01, False)):
        process.now = int(process.now) + 1 + lateness
        process.rest_until(int(process.now) + 1)
        watchdog.look(is_busy, process.now)
    assert watchdog.busy_share == 0.25


def test_a_thread_is_stuck_once_its_round_has_been_overdue_for_a_while_and_no_longer_when_it_rests(process, watchdog):
    process.rest_until(101)
    stuck = []
    for process.now in (100, 102, 103.5, 105):
        watchdog.look(True, process.now)
        stuck.append(watchdog.is_stuck(process.now))
    process.rest_until(106)
    watchdog.look(True, process.now)
    assert (stuck, watchdog.is_stuck(process.now)) == ([False, False, False, True], False)
