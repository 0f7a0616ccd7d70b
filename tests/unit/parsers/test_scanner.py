from datetime import UTC, datetime
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.log_lines import NOW, OOM, STORY, as_cri, as_docker, caught, cpp, scan, steps, timeout
from nccl_exporter.events.logs import Clock, Fault, NonFiniteLoss, Progress, SeqNums, Timeout
from nccl_exporter.limits import LINE_BYTES
from nccl_exporter.parsers.framing import Framer
from nccl_exporter.parsers.scanner import LogScanner

OLD = "[E ProcessGroupNCCL.cpp:737] " + caught(1)


def feed(data, cuts, **options):
    scanner = LogScanner(now=lambda: NOW, count_lines=True, **options)
    edges = [0, *sorted(cuts), len(data)]
    return [event for start, end in pairwise(edges) for event in scanner.feed(data[start:end])] + scanner.finish()


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


STREAMS = {
    "plain": STORY.encode(),
    "crlf": STORY.replace("\n", "\r\n").encode(),
    "cri": as_cri(STORY, 100),
    "docker": as_docker(STORY, 100),
    "overlong": STORY.encode() + b"x" * (LINE_BYTES - 100) + STORY.replace("\n", " ").encode() * 20,
}


@pytest.mark.parametrize("name", STREAMS)
@settings(max_examples=40)
@given(data=st.data())
def test_any_split_into_chunks_gives_the_same_events(name, data):
    stream = STREAMS[name]
    cuts = data.draw(st.lists(st.integers(0, len(stream)), max_size=30))
    assert feed(stream, cuts, exact=True) == scan(stream)


@pytest.mark.parametrize("name", ["plain", "cri", "docker"])
def test_byte_by_byte_gives_the_same_events(name):
    events = feed(STREAMS[name], range(len(STREAMS[name])), exact=True)
    assert events == scan(STREAMS[name])
    assert [type(event) for event in events] == [type(event) for event in scan(STORY)]
    assert len(only(Timeout, events)) == 9


@pytest.mark.parametrize(
    ("prefix", "rank", "local_rank"),
    [
        ("", None, None),
        ("[rank9]:", 9, None),
        ("[default1]:[rank9]:", 9, 1),
        (" 3: [default1]:", None, 1),
        ("[pod/train-0/main] 2026-05-20T10:00:00.1Z node-a: [rank9]:", 9, None),
        ("[1,9]<stderr>:", 9, None),
        ("[1,mpirank:9,algo-2]<stderr>:", 9, None),
        ("\x1b[36m(RayTrainWorker pid=7, ip=192.0.2.1)\x1b[0m [rank9]:", 9, None),
        ("(VllmWorker rank=9 pid=7) ERROR 05-20 10:00:00 [executor.py:48] ", 9, None),
        ("[2026-05-20 10:00:00 TP9] ", 9, None),
        (" 40%|████  | 4/10 [00:04<00:06,  1.00it/s][rank9]:", 9, None),
        ("[rank1]:[rank4]:", 1, None),
    ],
)
def test_wrappers(prefix, rank, local_rank):
    (event,) = only(Timeout, scan(prefix + OLD))
    assert (event.rank, event.local_rank, event.group_rank, event.seq) == (rank, local_rank, 1, 100)


def test_two_messages_on_one_line_keep_their_own_ranks():
    events = scan(cpp(8) + caught(0).strip() + cpp(9) + caught(1))
    assert [(event.rank, event.group_rank) for event in events] == [(8, 0), (9, 1)]


@pytest.mark.parametrize(("proof", "rank"), [("", None), (f"1: [rank1]: {OOM}\n", 3), (f"1: [rank8]: {OOM}\n", None)])
def test_srun_label_is_a_rank_only_once_it_has_matched_one(proof, rank):
    assert scan(f"{proof}3: {OOM}\n")[-1].rank == rank


def test_partial_records_are_joined_within_their_stream():
    first, *rest = as_cri(OLD, 60).splitlines(keepends=True)
    events = scan(first + as_cri("step 4", stream="stdout") + b"".join(rest))
    assert [type(event) for event in events] == [Progress, Timeout]


def test_whole_records_pass_unchanged_whether_or_not_a_partial_one_shares_their_chunk():
    whole = b"2026-05-20T10:00:00.5Z stdout F\n2026-05-20T10:00:00.5Z stdout F done\n"
    partial = b"2026-05-20T10:00:00.5Z stderr P half\n"
    together, apart = Framer(), Framer()
    together.feed(whole), apart.feed(whole)
    assert together.feed(whole + partial) == apart.feed(whole) + apart.feed(partial) == whole + b"\n"
    assert together.finish() == apart.finish() == b"half\r"


def test_last_partial_record_is_read_at_the_end():
    assert only(Fault, scan(b"2026-05-20T10:00:00Z stderr P " + OOM.encode() + b"\n"))[0].cause == "cuda_oom"


@pytest.mark.parametrize(
    ("prefix", "expected", "clock"),
    [
        ("2026-05-20T10:00:00.5Z stderr F [E101 01:01:01.0 a.cpp:1] ", datetime(2026, 5, 20, 10, 0, 0, 500000, UTC), Clock.ZONED),
        ("2026-05-20T12:00:00+02:00 ", datetime(2026, 5, 20, 10, tzinfo=UTC), Clock.ZONED),
        ("[2024-02-29 10:00:00,250] ", datetime(2024, 2, 29, 10, 0, 0, 250000), Clock.LOCAL),
        ("[E321 10:00:00.0 a.cpp:1] ", datetime(2026, 3, 21, 10), Clock.YEARLESS),
        ("[E1121 10:00:00.0 a.cpp:1] ", datetime(2025, 11, 21, 10), Clock.YEARLESS),
        ("2026-05-20 10:00:00 saving\nsome text\n", datetime(2026, 5, 20, 10), Clock.NONE),
    ],
)  # fmt: skip
def test_times(prefix, expected, clock):
    (event,) = scan(prefix + caught(1))
    assert (event.time, event.clock) == (expected.timestamp(), clock)


def test_an_impossible_date_is_no_date():
    assert scan("[E1341 10:00:00.0 a.cpp:1] " + caught(1))[0].time is None


def test_lines_are_numbered_by_newlines_alone():
    assert [event.line for event in scan("a\rb\r\nstep 1\rstep 2\n\n" + OLD)] == [2, 2, 4]


def test_peek_shows_an_unfinished_bar_but_no_unfinished_number():
    scanner = LogScanner(now=lambda: NOW)
    assert scanner.feed("\r 40%|████  | 4/10 [00:04<00:06,  1.00it/s]".encode()) == []
    assert [event.step for event in scanner.peek() + scanner.peek()] == [4, 4]
    assert [event.step for event in scanner.feed(b"\nstep 12")] == [4]
    assert scanner.peek() == []


def test_an_overlong_line_is_counted_once_and_still_read():
    scanner = LogScanner(now=lambda: NOW)
    events = scanner.feed(b"x" * (3 * LINE_BYTES - 50) + (cpp(1) + caught(1)).encode())
    assert ([event.rank for event in events], scanner.overlong_lines) == ([1], 1)


def test_a_run_of_steps_shrinks_but_keeps_the_last_loss_and_every_nan():
    bars = "".join(f"\r 1%| | {step}/900 [00:01<00:09, 1.00it/s]" for step in range(300))
    events = scan("loss: nan\n" * 300 + steps(1, 500) + "{'loss': 0.125, 'epoch': 1}\n" + bars, exact=False)
    assert len(only(NonFiniteLoss, events)) == 300
    assert [(event.step, event.loss) for event in only(Progress, events)][-4:-1] == [
        (None, 0.125),
        (297, None),
        (298, None),
    ]


def test_a_flood_keeps_every_timeout_the_last_counters_and_the_ends_of_each_repeat():
    events = scan("".join(timeout(1, seq) + OOM + "\n" for seq in range(1, 201)), exact=False)
    assert len(only(Timeout, events)) == 600
    assert [event.last_completed for event in only(SeqNums, events)] == [0, 199]
    assert [event.line for event in only(Fault, events) if event.cause == "cuda_oom"] == [6, 1200]


@pytest.mark.parametrize("start", [b"a\r2026-05-20T10:00:00Z stderr P b", b"2026-05-20T10:00:00Z stderr Pb"])
def test_what_only_resembles_a_container_record_is_plain_text_wherever_it_is_cut(start):
    stream = start + b"\nc\n"
    for cut in range(len(stream)):
        framer = Framer()
        assert (framer.feed(stream[:cut]) + framer.feed(stream[cut:]), framer.in_records) == (stream, False), cut
