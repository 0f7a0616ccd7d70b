"""The probe's reading of the hook's recorder, on made-up data. tests/drills has the same on PyTorch's own."""

import pickle
import sys
from contextlib import suppress

import pytest

from lab.fake_hook import FakeHook
from nccl_exporter.events.probe import Pending
from nccl_exporter.parsers.probe_record import parse_record
from nccl_probe.probe_parts import hooks, nccl2, probe, wire
from nccl_probe.probe_parts.settings import Settings

IN_SOME_CALL = {"frames": [["train.py", "main", 17]], "words": [], "blocked": False, "interpreting": False}
ASLEEP = {**IN_SOME_CALL, "words": ["sleep"]}
IN_TORCH = {**IN_SOME_CALL, "blocked": True}
BACKENDS = ("nccl2", "nccl-lazy", "gloo", "ucc")


class Rank(FakeHook):
    """A fake torch, and the real probe on a clock that `after` moves."""

    def __init__(self, monkeypatch, *backend, **options):
        super().__init__(*backend, **options)
        self.now, self.stack, self.settings = 100.0, IN_SOME_CALL, Settings()
        self.settings.ring = self.ring
        monkeypatch.setitem(sys.modules, "torch", self.torch)
        monkeypatch.setattr(nccl2, "find_watchdogs", lambda communicators: {})
        monkeypatch.setattr(probe.Host, "describe", lambda host, now: (dict(self.stack), []))
        self.probe = probe.Probe(self.c10d, self.settings, main_thread=0, hooks=hooks.Hooks())

    def after(self, seconds):
        self.probe.tick(self.now)
        if any(reader.has_unread_groups() for reader in self.probe._active()):
            self.probe.sample(self.now, 0)
        self.now += seconds
        self.probe.tick(self.now)
        return parse_record(wire.encode(self.probe.describe(self.now)))


@pytest.fixture
def rank(monkeypatch):
    return Rank(monkeypatch)


def numbers(record):
    return {group.name: (group.enqueued, group.completed) for group in record.groups}


def waits(record):
    return [(each.op, each.seq or each.peer or each.batch_peers) for each in record.pending]


@pytest.mark.parametrize("backend", BACKENDS)
def test_numbers_count_collectives_from_one_and_leave_out_transfers(monkeypatch, backend):
    rank = Rank(monkeypatch, backend)
    rank.new_group("7", [4, 5])
    rank.run(20, group="7")
    for _ in range(10):
        rank.run(3)
        rank.run(2, "send 5->6")
        rank.after(0.4)
    record = rank.after(4)
    assert (numbers(record), record.pending, record.limit) == ({"0": (30, 30), "7@4": (20, 20)}, (), None)
    assert (record.backend, record.hides_starts) == {"gloo": ("gloo", False), "ucc": ("other", False)}.get(
        backend, ("nccl", True)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_of_collectives_alone_is_followed_by_its_counters(monkeypatch, backend):
    rank = Rank(monkeypatch, backend)
    for step in range(1, 30):
        rank.run(9)
        unfinished = rank.call()
        assert numbers(rank.after(1)) == {"0": (10 * step, 10 * step - 1)}
        rank.complete(unfinished)
    assert rank.entry_dumps == [False]


def test_a_pipeline_that_is_never_idle_has_rising_numbers_that_are_never_too_high(rank):
    seen, queue = [], []
    for _ in range(50):
        queue += [rank.call(), *(rank.call("send 5->6") for _ in range(9))]
        while len(queue) > 15:
            rank.complete(queue.pop(0))
        truth = next(each["collective_seq_id"] - 1 for each in queue if not each["is_p2p"])
        seen.append(numbers(rank.after(0.4))["0"][1])
        assert truth - 2 <= seen[-1] <= truth
    assert (seen == sorted(seen), rank.probe.sampling_period(rank.now)) == (True, 0)
    # One whole reading, and then a few of its unfinished calls alone, to learn whom it sends to.
    assert rank.entry_dumps == [False, *[True] * 16]


def test_partners_are_not_looked_for_in_a_queue_so_long_that_reading_it_would_pause_the_job(rank):
    rank.run(10)
    queue = [rank.call("send 5->6") for _ in range(500)]
    for _ in range(20):
        queue.append(rank.call("send 5->6"))
        rank.complete(queue.pop(0))
        rank.after(0.4)
    assert rank.entry_dumps == [False]


def test_a_host_that_runs_ahead_waits_in_the_oldest_collective_and_gives_its_line(rank):
    rank.run(10)
    rank.after(1)
    for title in ("broadcast", "all_reduce", "all_reduce"):
        rank.call(title, callers=["step"])
    record = rank.after(4)
    [wait] = record.pending
    assert (numbers(record), rank.entry_dumps) == ({"0": (13, 10)}, [False, True])
    assert (wait.op, wait.seq, wait.shape, wait.started, wait.frames[0].function) == (
        ("broadcast", 11, "1024 Float", None, "step")
    )


def test_a_waiting_rank_and_an_idle_one_number_alike_after_a_graph_capture(monkeypatch):
    found = []
    for is_waiting in (False, True):
        rank = Rank(monkeypatch)
        rank.run(10)
        rank.capture(100)
        rank.run(1)
        if is_waiting:
            rank.call()
        record = rank.after(4)
        found.append((numbers(record)["0"][1], waits(record)))
    assert found == [(111, []), (111, [("all_reduce", 112)])]


def test_a_group_whose_entries_left_the_ring_before_they_were_read_has_its_numbers(monkeypatch):
    rank = Rank(monkeypatch, ring=16)
    rank.new_group("7", [4, 5])
    rank.run(3, group="7")
    rank.run(20)
    assert numbers(rank.after(1)) == {"0": (20, 20), "7@4": (3, 3)}


def test_an_unfinished_collective_that_other_groups_have_pushed_out_of_the_ring(monkeypatch):
    rank = Rank(monkeypatch, ring=16)
    rank.new_group("7", [4, 5])
    rank.run(3)
    rank.after(1)
    rank.call()
    rank.run(20, group="7")
    assert rank.after(4).pending == (Pending(op="unknown", group="0", group_title="ranks 0-7", seq=4, timeout=600),)


@pytest.mark.parametrize(
    ("callers", "expected"),
    [
        ([["isend", "batch_isend_irecv", "ring"]] * 2, [("send", (4, 6))]),
        (
            [["isend", "batch_isend_irecv", "forward"], ["irecv", "batch_isend_irecv", "backward"]],
            [("send", 6), ("recv", 4)],
        ),
        ([["isend", "send", "stage"], ["irecv", "recv", "stage"]], [("send", 6), ("recv", 4)]),
        ([[], []], [("send", (4, 6))]),
    ],
    ids=["one batch", "two batches", "two calls", "no frames"],
)
def test_of_what_may_be_one_batch_not_every_peer_is_late(rank, callers, expected):
    rank.run(10)
    rank.call("send 5->6", callers=callers[0])
    rank.call("recv 5<-4", callers=callers[1])
    record = rank.after(4)
    assert (numbers(record), waits(record)) == ({"0": (10, 10)}, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_call_that_raised_an_error_is_not_pending_once_others_have_passed_it(monkeypatch, backend):
    rank = Rank(monkeypatch, backend)
    rank.run(3)
    rank.call()
    rank.run(10)
    record = rank.after(4)
    assert (numbers(record), record.pending) == ({"0": (14, 14)}, ())


def test_on_gloo_a_receive_that_was_posted_early_holds_nothing_up_until_it_is_waited_for(monkeypatch):
    rank = Rank(monkeypatch, "gloo")
    rank.run(3)
    rank.call("recv 5<-4")
    rank.stack = ASLEEP
    assert waits(rank.after(4)) == []
    rank.stack = IN_TORCH
    assert waits(rank.after(1)) == [("recv", 4)]


def test_with_no_watchdog_an_operation_that_nobody_waits_for_is_not_pending(rank):
    rank.settings.blocking_wait = True
    rank.run(3)
    rank.call()
    rank.stack = ASLEEP
    assert waits(rank.after(4)) == []
    rank.stack = IN_TORCH
    assert waits(rank.after(1)) == [("all_reduce", 4)]


def test_a_rank_that_runs_on_after_its_timeout_has_not_recovered_unless_it_lives(rank):
    rank.new_group("7", [4, 5])
    rank.run(10)
    rank.call()
    stalled = rank.after(600)
    rank.groups["0"].error = "TIMEOUT"
    for seconds in range(60):
        rank.run(1, group="7")
        record = rank.after(1)
        is_held = (record.progress, record.pending) == (stalled.progress, stalled.pending)
        assert is_held == (seconds < 49)


def test_the_last_numbers_outlive_the_world_and_a_new_one_does_not_inherit_them(rank):
    rank.run(40)
    rank.after(1)
    rank.run(10)
    rank.run(3, "send 5->6")
    rank.destroy()
    assert numbers(rank.after(1)) == {"0": (50, 50)}
    rank.init()
    rank.run(2)
    assert numbers(rank.after(4)) == {"0": (2, 2)}


def test_waiting_in_the_first_collective_is_still_start_up(rank):
    rank.call()
    rank.call()
    record = rank.after(60)
    assert (record.progress, waits(record)) == (None, [("all_reduce", 1)])


def test_time_in_communication_is_not_made_up_where_the_watchdog_cannot_be_seen(rank):
    for _ in range(10):
        rank.run(1)
        record = rank.after(1)
    assert (record.hides_communication, ["watchdog" in note for note in record.notes]) == (True, [True])


def _without(key):
    return lambda document: {name: value for name, value in document.items() if name != key}


@pytest.mark.parametrize(
    ("change", "trouble"),
    [
        (lambda document: {**document, "version": "3.0"}, "unknown_shape"),
        (_without("pg_status"), "unknown_shape"),
        (_without("entries"), "unknown_shape"),
        (lambda document: {**document, "pg_status": {"0": {"enqueued": 1}}}, "unknown_shape"),
        (
            lambda document: {**document, "entries": [*map(_without("retired"), document.get("entries", ()))]},
            "unknown_shape",
        ),
        (lambda document: [], "unknown_shape"),
        (lambda document: {**document, "pg_config": {}}, "no_recorder"),
        (lambda document: {**document, "pg_status": {}}, "recorder_off"),
    ],
)
def test_a_recorder_that_has_changed_is_reported_and_progress_is_still_seen(rank, change, trouble):
    def changed(*options, **more):
        return pickle.dumps(change(pickle.loads(rank.dump(*options, **more))))

    rank.torch._C._distributed_c10d._dump_fr_trace = changed
    rank.run(5)
    with suppress(LookupError, TypeError, ValueError):  # The probe's thread forgives two errors in a row.
        rank.after(1)
    for _ in range(3):
        rank.run(5)
        record = rank.after(1)
    assert (record.trouble, bool(record.limit), record.torch) == (trouble, True, "2.16.0+cu132")
    assert record.progress >= rank.now - 1


@pytest.mark.parametrize(("backend", "trouble"), [("xccl", "no_recorder"), ("fake", None)])
def test_another_group_with_no_recorder_is_reported_unless_it_is_a_placeholder(rank, backend, trouble):
    rank.run(3)
    other = rank.new_group("7", [4, 5])
    other.name = lambda: backend
    del rank.c10d._world.pg_flight_recorder_hooks[other]
    record = rank.after(1)
    assert (record.trouble, record.limit, numbers(record)) == (trouble, None, {"0": (3, 3)})


def test_a_probe_that_cannot_read_torchs_tables_at_all_still_says_who_it_is(rank):
    del rank.c10d._world
    with pytest.raises(AttributeError):
        rank.after(1)
    record = parse_record(wire.encode(rank.probe.record_of_failure("no tables", rank.now)))
    assert (record.rank, record.world_size, record.torch, record.off) == (5, 8, "2.16.0+cu132", "no tables")
