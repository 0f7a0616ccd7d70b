"""The probe's reading of an NCCL recorder, which no machine without a GPU can make for real."""

import json
import os
import sys
import threading

import msgspec
import pytest

from lab.fake_torch import FakeNccl
from nccl_exporter.events.probe import Pending, ProbeRecord, Timing
from nccl_exporter.identity import environment
from nccl_exporter.parsers import stacks
from nccl_exporter.parsers.probe_record import parse_record
from nccl_probe import sitecustomize as probe_module


class Probed:
    def __init__(self, nccl):
        self.nccl, self.now = nccl, 100.0
        self.probe = probe_module.Probe(nccl.c10d, nccl.native, main_thread=0)

    def after(self, seconds):
        self.probe.tick(self.now)
        self.now += seconds
        self.probe.tick(self.now)
        return msgspec.json.decode(json.dumps(self.probe.describe(self.now)), type=ProbeRecord)


def install(monkeypatch, **options):
    nccl = FakeNccl(**options)
    monkeypatch.setitem(sys.modules, "torch", nccl.torch)
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", str(nccl.ring))
    return nccl


@pytest.fixture
def nccl(monkeypatch):
    return install(monkeypatch)


def numbers(record):
    return {group.name: (group.enqueued, group.completed) for group in record.groups}


def test_groups_are_named_alike_on_all_members_and_not_by_their_local_index(nccl):
    nccl.new_group("7", [4, 5])
    nccl.run(3)
    nccl.run(20, group="7")
    assert numbers(Probed(nccl).after(4)) == {"0": (3, 3), "7@4": (20, 20)}


def test_a_cpu_that_runs_ahead_waits_in_the_oldest_collective(nccl):
    nccl.run(10)
    for title in ("nccl:broadcast", "nccl:all_reduce", "nccl:all_reduce"):
        nccl.enqueue(title=title)
    record = Probed(nccl).after(4)
    assert numbers(record) == {"0": (13, 10)}
    assert record.pending == (Pending(op="broadcast", group="0", seq=11, shape="524288 bytes", timeout=600),)


def test_a_cpu_further_ahead_than_the_ring_is_long(monkeypatch):
    nccl = install(monkeypatch, ring=16)
    nccl.run(10)
    for _ in range(40):
        nccl.enqueue()
    record = Probed(nccl).after(4)
    assert numbers(record) == {"0": (50, 10)}
    assert [(op.op, op.seq) for op in record.pending] == [("unknown", 11)]


def test_sends_do_not_count_as_collectives_and_a_peer_is_a_global_rank(nccl):
    nccl.new_group("3", [1, 5])
    nccl.run(9, group="3")
    nccl.run(40, group="3", title="nccl:send 1->0", p2p=True)
    nccl.enqueue("3", "nccl:recv 1<-0", p2p=True)
    record = Probed(nccl).after(4)
    assert numbers(record)["3@1"] == (9, 9)
    assert record.pending == (Pending(op="recv", peer=1, timeout=600),)


def test_the_parts_of_a_finished_batch_are_not_pending(nccl):
    def batch():
        nccl.enqueue(title="nccl:send 5->6", p2p=True)
        nccl.enqueue(title="nccl:recv 5<-4", p2p=True, new_number=False)
        return nccl.enqueue(title="nccl:coalesced", p2p=True, new_number=False)

    probed = Probed(nccl)
    nccl.complete(batch())
    assert probed.after(4).pending == ()
    batch()
    assert {op.peer for op in probed.after(4).pending} == {4, 6, None}


def test_a_healthy_rank_is_followed_by_its_counters_alone(nccl):
    probed = Probed(nccl)
    nccl.run(10)
    probed.after(4)
    dumps = nccl.entry_dumps
    for _ in range(5):
        nccl.run(10)
        record = probed.after(1)
    assert numbers(record) == {"0": (60, 60)}
    assert (nccl.entry_dumps, record.pending, record.stack) == (dumps, (), None)


def test_a_frozen_rank_is_dumped_once(nccl):
    probed = Probed(nccl)
    nccl.run(10)
    for _ in range(100):
        probed.after(1)
    assert nccl.entry_dumps == 1
    assert probed.probe.dump_period(probed.now) == 0


def test_each_timing_has_its_own_method_and_is_sent_once(nccl):
    probed = Probed(nccl)
    nccl.complete(nccl.enqueue(), duration_ms=1.5)
    nccl.run(1, title="nccl:_all_gather_base")
    assert probed.after(4).timings == (
        Timing("all_reduce", 524288, 0.0015, "gpu_timing"),
        Timing("_all_gather_base", 524288, 0.07, "watchdog_poll"),
    )
    nccl.run(1)
    record = probed.after(4)
    assert (record.timing_batch, len(record.timings)) == (2, 1)


def test_waiting_in_the_first_collective_is_still_start_up(nccl):
    nccl.enqueue()
    assert Probed(nccl).after(60).progress is None


def test_pauses_are_remembered_for_a_restarted_daemon(nccl):
    probed = Probed(nccl)
    for pause in (1, 25, 1, 12):
        nccl.run(1)
        probed.after(pause)
    nccl.run(1)
    assert probed.after(1).pauses == (25, 12)
    assert probed.after(3600).pauses == ()


def test_a_new_world_does_not_inherit_the_numbers_of_the_old(nccl):
    probed = Probed(nccl)
    nccl.run(50)
    probed.after(1)
    nccl.destroy()
    assert numbers(probed.after(1)) == {"0": (50, 50)}
    nccl.init()
    record = probed.after(30)
    assert (numbers(record), record.progress) == ({"0": (None, None)}, None)
    nccl.run(2)
    assert numbers(probed.after(4)) == {"0": (2, 2)}


def test_an_old_torch_says_what_it_cannot_give_and_still_shows_progress(monkeypatch):
    nccl = install(monkeypatch, version="2.4.1")
    probed = Probed(nccl)
    probed.after(1)
    nccl.c10d.GroupMember.WORLD.operations = 30
    record = probed.after(1)
    assert record.limit == "sequence numbers on nccl need torch 2.5 or later"
    assert (record.groups, record.progress) == ((), 101)


@pytest.mark.parametrize(
    ("version", "before", "after"),
    [
        ("2.5.1", {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "512"}),
        ("2.10.0a0+git1", {"TORCH_FR_BUFFER_SIZE": "0"}, {"TORCH_FR_BUFFER_SIZE": "512"}),
        ("2.13.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "9000"}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "9000"}),
    ],
)
def test_the_recorder_is_switched_on_under_the_name_that_this_torch_expects(monkeypatch, version, before, after):
    install(monkeypatch, version=version)
    monkeypatch.setattr(os, "environ", dict(before))
    probe_module.switch_recorder_on()
    assert os.environ == after


def test_what_the_probe_writes_is_what_the_daemon_reads(nccl, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_EXPORTER_PROBE_DIR", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setattr(probe_module, "name_thread", lambda name: None)
    nccl.run(10)
    probed, publisher = Probed(nccl), probe_module.Publisher()
    expected = probed.after(4)
    publisher.open()
    publisher.write({"padding": "x" * 5000})
    publisher.write(msgspec.to_builtins(expected))
    (path,) = tmp_path.iterdir()
    assert parse_record(path.read_bytes()) == expected
    assert b"secret" not in path.read_bytes()
    publisher.unlink()
    publisher.forget()
    assert not path.exists()


def test_the_probe_never_writes_to_a_descriptor_that_the_job_has_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(probe_module, "name_thread", lambda name: None)
    publisher = probe_module.Publisher()
    publisher.open()
    (descriptor,) = publisher.files
    with open(tmp_path / "checkpoint", "wb") as checkpoint:
        os.dup2(checkpoint.fileno(), descriptor)
        with pytest.raises(RuntimeError):
            publisher.write({})
    os.close(descriptor)
    assert (tmp_path / "checkpoint").read_bytes() == b""


def test_a_bare_wait_is_communication_and_a_lock_is_not():
    lock = threading.Lock()
    work = type("Work", (), {"wait": lock.acquire})()

    def on_work():
        work.wait()

    def on_lock():
        lock.acquire()

    seen = {}
    for target in (on_work, on_lock):
        lock.acquire(blocking=False)
        thread = threading.Thread(target=target)
        thread.start()
        host = probe_module.Host(thread.ident)
        while not (stack := host.describe(1000.0)[0])["words"]:
            os.sched_yield()
        seen[target.__name__] = (stack["words"], host.held_up(in_flight=False))
        lock.release()
        thread.join()
    assert seen == {"on_work": (["wait"], True), "on_lock": (["acquire"], False)}


def test_the_lists_that_the_probe_must_repeat_agree_with_the_daemons():
    assert probe_module.COMMUNICATION_FILES == stacks.COMMUNICATION_FILES
    assert set(probe_module.ENV_NAMES) <= environment.KEPT
