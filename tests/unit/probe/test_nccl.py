"""The probe's reading of NCCL's recorder, on made-up data. tests/drills has the same on PyTorch's own."""

import sys

import pytest

from lab.fake_torch import FakeNccl
from nccl_exporter.events.probe import Frame, Pending, Timing
from nccl_exporter.parsers.probe_record import parse_record
from nccl_probe.probe_parts import hooks, probe, wire
from nccl_probe.probe_parts import nccl as reader
from nccl_probe.probe_parts.settings import Settings

IN_SOME_CALL = {"frames": [["train.py", "main", 17]], "words": [], "blocked": False, "interpreting": False}
ASLEEP = {**IN_SOME_CALL, "words": ["sleep"]}
IN_TORCH = {**IN_SOME_CALL, "blocked": True}


class Rank(FakeNccl):
    """A fake torch, and the real probe on a clock that `after` moves."""

    def __init__(self, monkeypatch, *, timed=False, **options):
        super().__init__(**options)
        self.now, self.stack, self.driver_answers = 100.0, IN_SOME_CALL, True
        self.settings = Settings()
        self.settings.ring, self.settings.timed = self.ring, timed
        monkeypatch.setitem(sys.modules, "torch", self.torch)
        monkeypatch.setattr(reader, "driver_answers", lambda: self.driver_answers)
        self.lost_watchdogs = 0
        monkeypatch.setattr(reader, "count_watchdogs", lambda: len(self.groups) - self.lost_watchdogs)
        monkeypatch.setattr(reader, "bind_thread", lambda: True)
        monkeypatch.setattr(reader, "sleep", lambda seconds: None)
        monkeypatch.setattr(probe.Host, "describe", lambda host, now: (dict(self.stack), []))
        self.probe = probe.Probe(self.c10d, self.settings, main_thread=0, hooks=hooks.Hooks())

    def after(self, seconds):
        self.probe.tick(self.now)
        self.now += seconds
        self.probe.tick(self.now)
        return parse_record(wire.encode(self.probe.describe(self.now)))


@pytest.fixture
def rank(monkeypatch):
    return Rank(monkeypatch)


def numbers(record):
    return {group.name: (group.enqueued, group.completed) for group in record.groups}


def test_groups_are_named_alike_on_all_members_and_not_by_their_local_index(rank):
    rank.new_group("7", [4, 5])
    rank.run(3)
    rank.run(20, group="7")
    assert numbers(rank.after(4)) == {"0": (3, 3), "7@4": (20, 20)}


def test_a_cpu_that_runs_ahead_waits_in_the_oldest_collective(rank):
    rank.run(10)
    for title in ("nccl:broadcast", "nccl:all_reduce", "nccl:all_reduce"):
        rank.enqueue(title=title)
    record = rank.after(4)
    assert numbers(record) == {"0": (13, 10)}
    assert record.pending == (
        Pending(
            op="broadcast",
            group="0",
            group_title="ranks 0-7",
            seq=11,
            shape="262144 BFloat16",
            timeout=600,
            order=10,
            frames=(),
        ),
    )


def test_a_cpu_further_ahead_than_the_ring_is_long(monkeypatch):
    rank = Rank(monkeypatch, ring=16)
    rank.run(10)
    for _ in range(40):
        rank.enqueue()
    record = rank.after(4)
    assert numbers(record) == {"0": (50, 10)}
    assert [(op.op, op.seq) for op in record.pending] == [("unknown", 11)]


def test_an_unfinished_collective_that_other_groups_have_pushed_out_of_the_ring(monkeypatch):
    rank = Rank(monkeypatch, ring=16)
    rank.new_group("7", [4, 5])
    rank.run(3)
    rank.enqueue()
    rank.run(20, group="7")
    assert rank.after(4).pending == (Pending(op="unknown", group="0", group_title="ranks 0-7", seq=4, timeout=600),)


def test_a_watchdog_that_retires_out_of_order_leaves_nothing_pending(rank):
    rank.run(4)
    fifth, sixth = rank.enqueue(), rank.enqueue()
    rank.complete(sixth)
    rank.complete(fifth)
    record = rank.after(4)
    assert (numbers(record), record.pending) == ({"0": (6, 6)}, ())


def test_sends_do_not_count_as_collectives_and_a_peer_is_a_global_rank(rank):
    rank.new_group("3", [1, 5])
    rank.run(9, group="3")
    for _ in range(40):
        rank.complete(rank.transfer("send 1->0", group="3"))
    rank.transfer("recv 1<-0", group="3")
    record = rank.after(4)
    assert numbers(record)["3@1"] == (9, 9)
    assert record.pending == (Pending(op="recv", peer=1, one_way=True, timeout=600, order=49, frames=()),)


def test_the_entry_that_closes_a_batch_is_no_collective(rank):
    rank.run(10)
    for _ in range(30):
        batch = rank.transfer("recv 5<-4", batched=True)
        assert numbers(rank.after(0.4)) == numbers(record := rank.after(4)) == {"0": (10, 10)}
        assert record.pending == (Pending(op="recv", peer=4, timeout=600, order=batch[0]["record_id"], frames=()),)
        rank.complete(batch)
        assert numbers(rank.after(0.4)) == numbers(record := rank.after(4)) == {"0": (10, 10)}
        assert record.pending == ()


def test_not_every_peer_of_an_unfinished_batch_is_late(rank):
    rank.run(10)
    rank.transfer("send 5->6", "recv 5<-4", batched=True)
    assert rank.after(4).pending == (Pending(op="send", batch_peers=(4, 6), timeout=600, order=12, frames=()),)


@pytest.mark.parametrize("later_collectives", [0, 1, 30])
@pytest.mark.parametrize("titles", [("send 5->6", "recv 5<-4"), ("send 5->6",)])
def test_a_batch_captured_in_a_cuda_graph_is_not_pending(rank, titles, later_collectives):
    rank.run(10)
    rank.after(1)
    rank.transfer(*titles, batched=True, captured=True)
    rank.run(later_collectives)
    # A lone part that little has passed looks just like a receive that was posted early.
    expected = 1 if (len(titles), later_collectives) == (1, 1) else 0
    assert len(rank.after(4).pending) == expected


def test_collectives_captured_in_a_cuda_graph_are_not_pending(rank):
    rank.run(10)
    rank.after(1)
    for captured in (1, 5):
        rank.groups["0"].collectives += captured
        rank.after(1)
        assert rank.after(4).pending == ()


def test_a_transfer_that_a_later_one_has_passed_is_pending_though_the_counters_are_level(rank):
    rank.run(1)
    rank.transfer("recv 5<-4")
    rank.complete(rank.transfer("send 5->6"))
    rank.stack = ASLEEP
    assert rank.after(4).pending == (Pending(op="recv", peer=4, one_way=True, timeout=600, order=1, frames=()),)


def test_a_collective_that_shares_its_number_with_a_finished_send_is_pending(rank):
    for _ in range(10):
        rank.complete(rank.transfer("send 5->6"))
        rank.run(1)
    rank.complete(rank.transfer("send 5->6"))
    rank.enqueue()
    record = rank.after(4)
    assert (numbers(record), [op.seq for op in record.pending]) == ({"0": (11, 10)}, [11])


def test_a_pipeline_that_is_never_idle_has_rising_numbers_without_a_dump(rank):
    seen, queue = [], []
    for _ in range(50):
        queue += [rank.enqueue(), *(rank.transfer("send 5->6") for _ in range(9))]
        while len(queue) > 15:
            rank.complete(queue.pop(0))
        seen.append(numbers(rank.after(0.4))["0"])
    assert seen == sorted(seen)
    assert all(enqueued - 4 <= completed < enqueued for enqueued, completed in seen[5:])
    assert rank.entry_dumps == []


@pytest.mark.parametrize("is_recorded", [False, True], ids=["making the communicator", "connecting"])
def test_a_first_collective_is_not_completed_while_the_host_is_inside_it(rank, is_recorded):
    rank.run(10)
    rank.new_group("7", [4, 5]).collectives += 1
    if is_recorded:
        rank.record("7", "nccl:all_reduce")["state"] = "completed"
    rank.stack = IN_TORCH
    record = rank.after(4)
    assert numbers(record)["7@4"] == (1, 0)
    assert record.pending == (Pending(op="unknown", group="7@4", group_title="ranks 4-5", seq=1, timeout=600),)
    assert rank.entry_dumps == []
    rank.stack = IN_SOME_CALL
    record = rank.after(1)
    assert (record.pending, record.stack.launching) == ((), True)


@pytest.mark.parametrize("ring", [512, 20_000])
def test_a_healthy_rank_is_followed_by_its_counters_alone(monkeypatch, ring):
    rank = Rank(monkeypatch, ring=ring)
    for step in range(1, 60):
        rank.run(10)
        record = rank.after(1)
        assert (numbers(record), rank.probe.sampling_period(rank.now)) == ({"0": (10 * step, 10 * step)}, 0)
    assert (rank.entry_dumps, record.pending, record.stack, record.timings) == ([], (), None, ())


def test_a_waiting_rank_is_dumped_once_and_briefly_and_a_sleeping_one_never(rank):
    rank.run(10)
    rank.stack = ASLEEP
    assert (rank.after(4).pending, rank.entry_dumps) == ((), [])
    rank.enqueue()
    for _ in range(100):
        rank.after(1)
    assert rank.entry_dumps == [True]


@pytest.mark.parametrize("answer", [False, None], ids=["blocked", "not known"])
def test_the_counters_speak_until_the_driver_is_seen_to_answer(monkeypatch, answer):
    rank = Rank(monkeypatch, timed=True)
    rank.run(10)
    rank.enqueue()
    rank.driver_answers = answer
    assert rank.after(4).pending == (Pending(op="unknown", group="0", group_title="ranks 0-7", seq=11, timeout=600),)
    rank.probe.sample(rank.now, 0)
    assert rank.entry_dumps == []
    rank.driver_answers = True
    assert [op.op for op in rank.after(1).pending] == ["all_reduce"]


def test_each_timing_is_sent_once(monkeypatch):
    rank = Rank(monkeypatch, timed=True)
    for batch, milliseconds in enumerate((1.5, 2.5), 1):
        rank.complete(rank.enqueue(), duration_ms=milliseconds)
        rank.after(1)
        assert rank.probe.sampling_period(rank.now)
        rank.probe.sample(rank.now, 0)
        record = rank.after(1)
        assert (record.timing_batch, record.timings) == (
            batch,
            (Timing("all_reduce", 524288, milliseconds / 1e3, "gpu_timing"),),
        )


def test_a_ring_too_long_to_read_quickly_is_not_sampled_and_the_record_says_so(monkeypatch):
    rank = Rank(monkeypatch, timed=True, ring=20_000)
    rank.run(9000)
    record = rank.after(1)
    assert rank.probe.sampling_period(rank.now) == 0
    assert ["latency is not sampled" in note for note in record.notes] == [True]


def test_waiting_in_the_first_collective_is_still_start_up(rank):
    rank.enqueue()
    assert rank.after(60).progress is None


def test_pauses_are_remembered_for_a_restarted_daemon(rank):
    for pause in (1, 25, 1, 12):
        rank.run(1)
        rank.after(pause)
    rank.run(1)
    assert rank.after(1).pauses == (25, 12)
    assert rank.after(3600).pauses == ()


def test_a_new_world_does_not_inherit_the_numbers_of_the_old(rank):
    rank.run(40)
    rank.after(1)
    rank.run(10)
    rank.destroy()
    assert numbers(rank.after(1)) == {"0": (50, 50)}
    rank.init()
    record = rank.after(30)
    assert (numbers(record), record.progress) == ({"0": (None, None)}, None)
    rank.run(2)
    assert numbers(rank.after(4)) == {"0": (2, 2)}


def test_of_too_many_groups_those_used_last_are_reported(rank):
    for number in range(1, 200):
        rank.new_group(str(number), [4, 5])
    rank.run(3, group="199")
    record = rank.after(1)
    assert (len(record.groups), record.groups_left_out, numbers(record)["199@4"]) == (128, 72, (3, 3))


def test_an_old_torch_says_what_it_cannot_give_and_still_shows_progress(monkeypatch):
    rank = Rank(monkeypatch, version="2.4.1")
    rank.after(1)
    rank.groups["0"].collectives = 30
    record = rank.after(1)
    assert record.limit == "sequence numbers on nccl need torch 2.5 or later"
    assert (record.groups, record.progress) == ((), 101)


@pytest.mark.parametrize("op", ["all_reduce", "all_reduce_barrier", "reduce", "_allgather_base", "_all_gather_base"])
def test_the_shape_has_the_type_wherever_members_must_agree(rank, op):
    rank.run(1)
    rank.enqueue(title=f"nccl:{op}", dtype="Half")
    assert [each.shape for each in rank.after(4).pending] == ["262144 Half"]


def test_only_the_earliest_collective_brings_its_frames_and_none_where_cpp_frames_are_recorded(monkeypatch):
    for records_cpp_frames, frames in ((False, (Frame("/app/train.py", "step", 7),)), (True, None)):
        rank = Rank(monkeypatch)
        rank.settings.records_cpp_frames = records_cpp_frames
        rank.new_group("7", [4, 5])
        rank.run(3)
        for group in ("7", "0"):
            rank.enqueue(group)[0]["callers"] = [{"filename": "/app/train.py", "name": "step", "line": 7}]
        assert {each.group: each.frames for each in rank.after(4).pending} == {"0": None, "7@4": frames}


def test_with_timing_a_start_that_moves_no_counter_is_noticed_all_the_same(monkeypatch):
    rank = Rank(monkeypatch, timed=True)
    rank.run(50)
    rank.status["0"]["last_started_collective"] = 50
    entry, _ = rank.transfer("recv 5<-4")
    assert [each.started for each in rank.after(4).pending] == [False]
    entry["state"] = "started"
    assert [each.started for each in rank.after(6).pending] == [True]
    dumps = len(rank.entry_dumps)
    rank.after(60)
    assert len(rank.entry_dumps) == dumps


def test_entries_are_left_alone_once_a_watchdog_has_ended(rank):
    rank.run(10)
    rank.enqueue()
    rank.lost_watchdogs = 1
    record = rank.after(4)
    assert (record.unwatched, [each.seq for each in record.pending], rank.entry_dumps) == (True, [11], [])


def test_before_its_first_collective_ends_a_rank_gives_its_stack_and_reads_no_entries(rank):
    assert rank.after(1).stack is None
    rank.enqueue()
    record = rank.after(4)
    assert (record.progress, [each.seq for each in record.pending], rank.entry_dumps) == (None, [1], [])
    assert record.stack.frames


def test_a_default_group_that_shrinks_in_place_begins_a_new_attempt(rank):
    rank.run(3)
    before = rank.after(1)
    rank.c10d.get_rank, rank.c10d.get_world_size = (lambda: 4), (lambda: 7)
    shrunk = rank.after(1)
    assert before.joined is None  # It had its group at the first look.
    assert (before.has_rejoined, shrunk.has_rejoined, shrunk.progress) == (False, True, None)
    assert (shrunk.rank, shrunk.world_size, shrunk.groups[0].size) == (4, 7, 7)
    rank.run(3)
    assert rank.after(1).first_progress > shrunk.joined >= before.first_progress


def test_a_wait_to_be_fed_is_no_pause_to_learn_from(rank):
    rank.run(3)
    for title, pauses in (("nccl:broadcast", ()), ("nccl:all_reduce", (30,))):
        work = rank.enqueue(title=title)
        rank.after(30)
        rank.complete(work)
        assert rank.after(0).pauses == pauses


def test_the_probe_remembers_how_long_a_wait_at_a_line_took(rank):
    rank.run(3)
    rank.stack = ASLEEP
    assert [rank.after(10).stack.waited for _ in range(3)] == [10, 20, 30]
    rank.run(1)
    assert rank.after(4).stack.longest_wait == 30
