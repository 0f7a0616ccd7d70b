"""The watchdog thread as /proc shows it, one look after another."""

import itertools

import pytest

from nccl_probe.probe_parts import driver, procfs

RESTING = "202 0x55d 0x189 0x0 0x7f1a9f0138e0 0x0 0xffffffff 0x7f1a9f013300 0x7f1aa02a3f16"
ON_A_LOCK = "202 0x55d 0x80 0x2 0x0 0x0 0x0"
POLLING = "230 0x0 0x0 0x7f1a9f013540 0x0 0x0 0x0"


@pytest.mark.parametrize(
    ("threads", "answer"),
    [
        ([(RESTING, 0.1)], True),
        ([(RESTING, 0.1), (RESTING, 0.1)], True),
        ([(RESTING, 0.1), (ON_A_LOCK, 0)], False),
        ([(RESTING, 0)], False),
        ([(ON_A_LOCK, 1)], False),
        ([(POLLING, 0.5)], False),
        ([("running", 0)], False),
        ([(None, 0.1)], None),
        ([], None),
    ],
)
def test_only_a_watchdog_that_returns_to_its_timed_wait_shows_that_the_driver_answers(
    tmp_path, monkeypatch, threads, answer
):
    looks = itertools.count()

    def next_look(_=None):
        look = next(looks)
        for number, (call, waits_per_look) in enumerate(threads):
            folder = tmp_path / str(number)
            folder.mkdir(exist_ok=True)
            (folder / "comm").write_text("pt_nccl_watchdg\n")
            (folder / "status").write_text(f"Name:\tx\nvoluntary_ctxt_switches:\t{int(look * waits_per_look)}\n")
            if call:
                (folder / "syscall").write_text(call)

    monkeypatch.setattr(driver, "sleep", next_look)
    monkeypatch.setattr(procfs, "FUTEX", "202")
    next_look()
    assert driver.driver_answers(str(tmp_path)) is answer
