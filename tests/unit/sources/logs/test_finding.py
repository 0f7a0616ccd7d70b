import errno
import os

import pytest

from nccl_exporter import limits
from nccl_exporter.sources.logs import finder, mounts, searcher
from tests.support.logs import append, open_under

LOGS = ["a.log", "slurm-7.out", "job.o77", "stdout", "run/0/stderr.log", "workerlog.0", "workerlog.1", "run/b.log"]
OTHERS = ["a.log.1", "a.log.20260101-101010", "a.log-20260101", "a.log.2.gz", "model.pt", "train.py", ".git/x.log"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", LOGS),
        ("**", LOGS),
        ("*", LOGS),
        ("*.log", ["a.log"]),
        ("a.log*", ["a.log"]),
        ("**/*.log", ["a.log", "run/b.log", "run/0/stderr.log"]),
        ("r*/*/std???.log", ["run/0/stderr.log"]),
        ("r*", ["run/b.log", "run/0/stderr.log"]),
        ("run/", ["run/b.log", "run/0/stderr.log"]),
        ("model.pt", ["model.pt"]),
        ("a.log.1", ["a.log.1"]),
        ("*.py", ["train.py"]),
        (".git", [".git/x.log"]),
    ],
)
def test_what_a_pattern_follows(tail, tmp_path, pattern, expected):
    for name in LOGS + OTHERS:
        append(tmp_path / name, f"{name}\n")
    tailer = tail(f"{tmp_path}/{pattern}")
    tailer.tick()
    assert sorted(tailer.lines()) == sorted(expected)


@pytest.mark.parametrize("pattern", ["run[1]", "run[1]/a[0].log"])
def test_brackets_in_a_real_name_are_literal(tail, tmp_path, pattern):
    append(tmp_path / "run[1]/a[0].log", "one\n")
    assert tail(tmp_path / pattern).lines() == ["one"]


@pytest.mark.parametrize("pattern", ["later", "later/**/*.log", "later/deep/a.log"])
def test_a_path_that_appears_later_is_read_from_its_start(tail, tmp_path, pattern):
    tailer = tail(tmp_path / pattern, replay_bytes=4)
    assert tailer.health.up
    assert "waiting for" in tailer.health.detail
    append(tmp_path / "later/deep/a.log", "one\ntwo\nthree\n")
    assert tailer.tick() == ["one", "two", "three"]
    assert tailer.reads()[0].replayed_until is None
    assert tailer.health.detail == ""


def test_no_patterns_is_healthy(tail):
    assert tail().health.up


def test_a_file_found_in_several_ways_is_read_once_under_its_own_name(tail, tmp_path):
    log = append(tmp_path / "deep/a.log", "one\n")
    (tmp_path / "latest.log").symlink_to(log)
    tailer = tail(tmp_path, f"{tmp_path}/**/*.log", log)
    assert tailer.lines() == ["one"]
    assert tailer.reads()[0].path == str(log)
    assert open_under(tmp_path) == [str(log)]


def test_a_named_link_is_followed_anywhere_and_through_swaps(tail, tmp_path):
    link = tmp_path / "current.log"
    link.symlink_to(append(tmp_path / "a/out", "one\n"))
    tailer = tail(link)
    link.unlink()
    link.symlink_to(append(tmp_path / "b/out", "two\n"))
    tailer.tick()
    assert tailer.lines() == ["one", "two"]


def test_a_named_link_to_a_folder_is_followed_through_swaps(tail, tmp_path):
    link = tmp_path / "latest"
    link.symlink_to(append(tmp_path / "a/x.log", "one\n").parent)
    tailer = tail(link)
    link.unlink()
    link.symlink_to(append(tmp_path / "b/x.log", "two\n").parent)
    assert tailer.tick() == ["two"]


@pytest.mark.parametrize("pattern", ["", "**/*.log", "*/*.log", "*.log"])
def test_links_out_of_the_root_are_not_followed(tail, tmp_path, pattern):
    secret = append(tmp_path / "root-sibling/secret.log", "secret\n")
    root = tmp_path / "root"
    root.mkdir()
    (root / "file.log").symlink_to(secret)
    (root / "folder").symlink_to(secret.parent)
    (root / "loop").symlink_to(root)
    tailer = tail(f"{root}/{pattern}")
    tailer.tick()
    assert tailer.lines() == []
    assert set(tailer.dropped()) == {"unsafe_link"}
    assert tailer.health.up


@pytest.mark.parametrize(("mode", "expected"), [(0o755, ["one", "two"]), (0o777, [])])
@pytest.mark.parametrize("target", ["docker/containers/ab12/ab12-json.log", "pods/ns_pod_uid/main/0.log"])
def test_runtime_links_are_followed_unless_anyone_could_plant_them(tail, tmp_path, target, mode, expected):
    log = append(tmp_path / target, "one\n")
    folder = tmp_path / "root/pod"
    folder.mkdir(parents=True)
    folder.parent.chmod(0o755)
    folder.chmod(mode)
    (folder / "0.log").symlink_to(log)
    tailer = tail(folder.parent)
    tailer.tick()
    log.rename(f"{log}.1")
    append(log, "two\n")
    tailer.tick()
    assert tailer.lines() == expected


def test_a_fifo_is_never_opened(tail, tmp_path):
    os.mkfifo(tmp_path / "pipe.log")
    tailer = tail(tmp_path, tmp_path / "pipe.log")
    tailer.tick()
    assert tailer.dropped() == ["not_a_file"]


@pytest.mark.parametrize(("call", "name"), [("open", "closed/a.log"), ("scandir", "closed")])
def test_a_denied_path_is_counted_once_and_recovers(tail, tmp_path, monkeypatch, call, name):
    append(tmp_path / "closed/a.log", "old\nhidden\n")
    append(tmp_path / "b.log", "open\n")
    real = getattr(os, call)

    def denied(path, *rest):
        if path == str(tmp_path / name):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *rest)

    monkeypatch.setattr(os, call, denied)
    tailer = tail(tmp_path, replay_bytes=7)
    tailer.tick()
    assert (tailer.lines(), tailer.dropped(), tailer.health.up) == (["open"], ["unreadable"], False)
    assert tailer.health.detail == f"cannot read {tmp_path / name}: Permission denied"
    monkeypatch.undo()
    assert tailer.tick() == ["hidden"]
    assert tailer.health.up


def test_at_the_cap_stale_logs_give_way_and_resume_where_they_stopped(tail, tmp_path):
    old = append(tmp_path / "old.log", "old\n")
    os.utime(old, (1000, 1000))
    tailer = tail(tmp_path, capacity=1)
    new = append(tmp_path / "new.log", "new\n")
    assert tailer.tick() == ["new"]
    tailer.tick()
    assert tailer.health.up
    assert open_under(tmp_path) == [str(new)]
    append(old, "again\n")
    assert tailer.tick(60) == []
    assert not tailer.health.up
    assert tailer.dropped() == ["too_many_files"]
    new.unlink()
    assert [line for _ in range(3) for line in tailer.tick()] == ["again"]
    assert tailer.health.up


def test_too_many_folders_is_said_once(tail, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LOG_FOLDERS", 3)
    for name in "abcd":
        append(tmp_path / name / "x.log", "x\n")
    tailer = tail(tmp_path)
    tailer.tick()
    assert (len(tailer.lines()), tailer.dropped()) == (2, ["too_many_folders"])


def test_a_mount_below_the_root_is_searched_on_its_own_thread(tail, tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "mount_points", lambda: frozenset({str(tmp_path / "nfs")}))
    log = append(tmp_path / "nfs/a.log", "one\n")
    tailer = tail(tmp_path)
    assert (tailer.lines(), len(tailer.threads)) == (["one"], 3)
    log.unlink()
    log.parent.rmdir()
    for _ in range(4):
        tailer.tick()
    assert (tailer.closed(), len(tailer.threads)) == ([str(log)], 1)


@pytest.mark.parametrize(
    ("is_local", "is_watched", "has_link", "is_slower"),
    [(True, True, False, True), (False, True, False, False), (True, False, False, False), (True, True, True, False)],
)
def test_the_timer_is_slower_only_where_inotify_hears_everything(
    tail, tmp_path, monkeypatch, is_local, is_watched, has_link, is_slower
):
    monkeypatch.setattr(finder, "local_devices", lambda: {tmp_path.stat().st_dev} if is_local else set())
    monkeypatch.setattr(searcher, "_FASTEST_SEARCH_SECONDS", 15)
    append(tmp_path / "a.log", "")
    if has_link:
        (tmp_path / "latest.log").symlink_to("a.log")
    tailer = tail(tmp_path, watch=lambda *_: (lambda: None) if is_watched else None)
    tailer.tick()
    append(tmp_path / "b.log", "unannounced\n")
    found = tailer.tick(15) + tailer.tick(1)
    assert found == ([] if is_slower else ["unannounced"])
    assert found + tailer.tick(44) + tailer.tick(1) == ["unannounced"]


def test_proc_is_not_taken_for_a_local_disk():
    assert os.stat("/proc").st_dev not in mounts.local_devices()
