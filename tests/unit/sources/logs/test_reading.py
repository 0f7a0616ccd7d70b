import errno
import itertools
import os
import random

import pytest

from nccl_exporter.sources.logs.tail import CHUNK_BYTES
from tests.support.logs import Line, LineScanner, Tailer, append, open_under, process_log


@pytest.mark.parametrize(
    ("replay", "expected"), [(0, []), (5, []), (6, ["three"]), (9, ["three"]), (99, ["one", "two", "three"])]
)
def test_the_replayed_tail_is_bounded_whole_lines_and_dated(tail, tmp_path, replay, expected):
    log = append(tmp_path / "a.log", "one\ntwo\nthree\n")
    os.utime(log, (1000, 1000))
    tailer = tail(log, replay_bytes=replay)
    assert tailer.lines() == expected
    append(log, "four\n")
    assert tailer.tick() == ["four"]
    assert [read.replayed_until for read in tailer.reads()] == [1000, None]


def test_only_a_log_that_has_long_shown_nothing_is_polled_less_often(tail, tmp_path):
    trains, bystander = append(tmp_path / "a.log", "step\n"), append(tmp_path / "b.log", "")
    with append(tmp_path / "of-a-rank", "").open() as of_a_rank:
        tailer = tail(tmp_path / "*.log")
        tailer.follower.follow([process_log(of_a_rank)])
        tailer.tick()
        tailer.tick(60)
        young = append(tmp_path / "c.log", "")
        tailer.tick()
        for log in (trains, bystander, young, tmp_path / "of-a-rank"):
            append(log, f"{log.name}\n")
        assert sorted(tailer.tick(1)) == ["a.log", "c.log", "of-a-rank"]
        assert tailer.tick(3) == ["b.log"]
        append(bystander, "again\n")
        assert tailer.tick(1) == ["again"]


def test_an_old_file_that_is_moved_in_is_replayed_as_old(tail, tmp_path):
    tailer = tail(tmp_path / "*.log", replay_bytes=4)
    old = append(tmp_path / "old", "one\ntwo\n")
    os.utime(old, (1000, 1000))
    old.rename(tmp_path / "a.log")
    assert tailer.tick() == ["two"]
    assert tailer.reads()[0].replayed_until == 1000


def test_a_renamed_file_is_drained_first_and_followed_through_a_long_silence(tail, tmp_path):
    log = append(tmp_path / "0.log", "")
    tailer = tail(tmp_path)
    append(log, "x" * 3 * CHUNK_BYTES + "\n")
    rotated = log.rename(tmp_path / "0.log.20260101-000000")
    append(log, "new\n")
    assert [line[:3] for line in tailer.tick()] == ["xxx", "new"]
    tailer.tick()
    tailer.tick(1800)
    append(rotated, "timeout\n")
    assert tailer.tick() == ["timeout"]
    tailer.tick(3600)
    assert open_under(tmp_path) == [str(log)]
    assert {read.path for read in tailer.reads()} == {str(log)}
    assert tailer.closed() == []


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("moment", range(1, 16))
def test_a_rotation_in_the_middle_of_a_search_loses_nothing(tail, tmp_path, monkeypatch, moment, numbered):
    log = append(tmp_path / "0.log", "")
    tailer = tail(tmp_path)
    generations, calls = itertools.count(1), itertools.count(1)

    def rotate():
        generation = next(generations)
        append(log, f"{generation}\n")
        for number in range(generation - 1, 0, -1) if numbered else ():
            os.rename(f"{log}.{number}", f"{log}.{number + 1}")
        log.rename(f"{log}.1" if numbered else f"{log}.2026010{generation}")
        append(log, "")

    def interrupted(call):
        return lambda *args, **options: (next(calls) == moment and rotate()) or call(*args, **options)

    rotate()
    rotate()
    for name in ("stat", "open", "scandir", "listdir"):
        monkeypatch.setattr(os, name, interrupted(getattr(os, name)))
    for _ in range(4):
        tailer.tick()
    assert sorted(tailer.lines()) == ["1", "2", "3"]


def test_old_copies_are_not_read_when_their_log_appears(tail, tmp_path):
    os.utime(append(tmp_path / "a.log.1", "yesterday\n"), (1000, 1000))
    tailer = tail(tmp_path / "*.log")
    append(tmp_path / "a.log", "today\n")
    assert tailer.tick() == ["today"]


def test_a_deleted_file_is_finished_and_closed(tail, tmp_path):
    log = append(tmp_path / "a.log", "one\n")
    tailer = tail(tmp_path)
    append(log, "no newline")
    log.unlink()
    tailer.tick()
    tailer.tick()
    assert (tailer.lines(), tailer.closed()) == (["one", "no newline"], [str(log)])
    assert (tailer.totals.files, tailer.totals.read_bytes, open_under(tmp_path)) == (0, 14, [])


@pytest.mark.parametrize("second", ["2", "second", "second and longer"])
def test_a_rewritten_file_with_the_same_banner_is_read_again(tail, tmp_path, second):
    log = append(tmp_path / "a.log", "banner\nfirst.\n")
    os.utime(log, (1000, 1000))
    tailer = tail(log)
    log.write_text(f"banner\n{second}\n")
    assert tailer.tick(30) == ["banner", second]


def test_the_hole_left_by_a_writer_that_does_not_append_is_skipped(tail, tmp_path):
    log = append(tmp_path / "a.log", "one\n")
    tailer = tail(log)
    with log.open("wb") as file:
        file.seek(1 << 30)
        file.write(b"two\n")
    assert tailer.tick() == ["two"]
    assert tailer.dropped() == []
    assert tailer.totals.read_bytes < 3 * CHUNK_BYTES


def test_a_flood_takes_turns_with_other_files(tail, tmp_path):
    flood, calm = append(tmp_path / "flood.log", ""), append(tmp_path / "calm.log", "")
    tailer = tail(tmp_path)
    append(flood, ("x" * 1023 + "\n") * 4096)
    reader = tailer.threads[-1].work
    reader.step(tailer.now + 1)
    append(calm, "calm\n")
    reader.step(tailer.now + 2)
    assert "calm" in tailer.lines()
    assert tailer.follower.review(0)[1].unread_bytes == 4096 * 1024 - CHUNK_BYTES


def test_growth_without_events_is_announced_every_ten_seconds(tail, tmp_path):
    log = append(tmp_path / "a.log", "")
    tailer = tail(log)
    for _ in range(6):
        append(log, ".")
        tailer.tick(7.5)
    assert len(tailer.reads()) == 3


@pytest.mark.parametrize(
    ("data", "reasons"),
    [
        (random.Random(1).randbytes(5000), ["binary"]),
        (random.Random(1).randbytes(8 * CHUNK_BYTES), ["binary"]),
        ("café au lait\n".encode("latin-1"), ["not_utf8"]),
        (b"T stderr P \xe2\x96\nT stderr F \x88 cut by the runtime \xe2\x96\x88\n", []),
        ("█".encode() * 2000, []),
    ],
    ids=["binary", "checkpoint", "latin-1", "cri", "cut"],
)
def test_bad_content_is_counted_once_and_later_lines_still_count(tail, tmp_path, data, reasons):
    log = append(tmp_path / "a.log", data)
    tailer = tail(log)
    append(log, data + b"\nlast\n")
    assert tailer.tick()[-1] == "last"
    assert tailer.dropped() == reasons
    assert tailer.totals.read_bytes <= 4 * CHUNK_BYTES


def test_a_parser_failure_stays_in_its_chunk(tail, tmp_path):
    class Fragile(LineScanner):
        def feed(self, chunk):
            if b"poison" in chunk:
                raise IndexError
            return super().feed(chunk)

    log = append(tmp_path / "a.log", "poison\n")
    tailer = tail(log, scanner=Fragile)
    append(log, "fine\n")
    assert (tailer.tick(), tailer.dropped()) == (["fine"], ["parser_error"])


def test_the_scanners_peek_and_overlong_lines_are_passed_on(tail, tmp_path):
    class Peeking(LineScanner):
        overlong_lines = 2

        def peek(self):
            return [Line(text=b"peeked")]

    tailer = tail(append(tmp_path / "a.log", "bar"), scanner=Peeking)
    assert (tailer.lines(), tailer.dropped()) == (["peeked"], ["overlong_line"])


@pytest.mark.parametrize(("code", "up"), [(errno.EIO, False), (errno.ESTALE, True)])
def test_a_read_error_is_survived(tail, tmp_path, monkeypatch, code, up):
    def failing(*_):
        raise OSError(code, os.strerror(code))

    log = append(tmp_path / "a.log", "")
    tailer = tail(tmp_path)
    append(log, "one\n")
    monkeypatch.setattr(os, "pread", failing)
    assert tailer.tick() == []
    assert tailer.health.up is up
    monkeypatch.undo()
    assert tailer.tick(60) == ["one"]
    assert tailer.health.up


def test_a_ranks_log_is_drained_for_a_minute_after_it_dies_and_never_read_twice(tail, tmp_path):
    log = append(tmp_path / "a.log", "one\n")
    tailer = tail()
    with log.open() as file:
        tailer.follower.follow([process_log(file)])
        assert tailer.tick() == ["one"]
    tailer.follower.follow([])
    tailer.tick()
    tailer.tick(50)
    append(log, "failure table\n")
    assert tailer.tick(1) == ["failure table"]
    tailer.tick(60)
    assert (tailer.closed(), tailer.threads) == (["/in/container.log"], [])
    with append(log, "next job\n").open() as file:
        tailer.follower.follow([process_log(file)])
        assert tailer.tick() == ["next job"]


def test_a_ranks_log_that_a_pattern_matches_too_is_read_once(tail, tmp_path):
    log = append(tmp_path / "a.log", "one\n")
    tailer = tail(tmp_path)
    with log.open() as file:
        tailer.follower.follow([process_log(file)])
        append(log, "two\n")
        tailer.tick()
    tailer.follower.follow([])
    tailer.tick()
    tailer.tick(3600)
    assert (tailer.lines(), tailer.totals.files) == (["one", "two"], 1)


def test_a_reused_descriptor_or_a_pipe_is_not_read(tail, tmp_path):
    tailer = tail()
    reading, writing = os.pipe()
    with append(tmp_path / "a.log", "").open() as file, append(tmp_path / "secret", "secret\n").open() as secret:
        log = process_log(file)
        os.dup2(secret.fileno(), file.fileno())
        with open(reading) as pipe, open(writing, "w"):
            tailer.follower.follow([log, process_log(pipe)])
            assert (tailer.tick(), tailer.totals.files) == ([], 0)


@pytest.mark.parametrize(
    ("ending", "is_written_since"), [("srun: error: task 3: Aborted\n", False), ("synced\n", True)]
)
def test_a_files_time_dates_its_failure_only_if_it_ends_with_it(tmp_path, ending, is_written_since):
    tailer = Tailer(append(tmp_path / "a.log", f"timeout\n{ending}"))
    tailer.tick()
    assert [read.is_written_since for read in tailer.reads()] == [is_written_since]
    tailer.close()


def test_an_abandoned_last_line_does_not_become_news_when_the_file_is_written_to(tmp_path):
    path = append(tmp_path / "a.log", "old timeout")
    os.utime(path, (1000, 1000))
    tailer = Tailer(path)
    tailer.tick()
    append(path, "\nnew\n")
    tailer.tick()
    when = {line.text: read.replayed_until for read in tailer.reads() for line in read.events if line.text}
    assert when == {b"old timeout": 1000, b"new": None}
    tailer.close()
