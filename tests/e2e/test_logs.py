"""The real daemon, on logs that misbehave."""

import os
import random
import shutil
import subprocess
import sys
import threading

import pytest

from lab import hung_mount
from lab.daemon import EXPORTER, Daemon
from lab.servers import wait_until
from nccl_exporter.events.base import CollectorHealth
from nccl_exporter.events.files import LogRead
from nccl_exporter.sources.logs import LogSource, searcher, worker_thread
from tests.support.exit_barrier import STORE_LOST, at_the_barrier
from tests.support.logs import append, open_under, process_log


def timeout_line(rank, seq=7):
    return f"[rank{rank}]:[E ProcessGroupNCCL.cpp:563] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600052 milliseconds before timing out.\n"


def timeouts(metrics, **labels):
    return sum(sample.value for sample in metrics.select("nccl_watchdog_timeouts_total", **labels))


def is_up(metrics):
    return metrics.value("nccl_exporter_collector_up", collector="logs")


def test_bad_logs_are_counted_logged_once_and_harm_nothing(tmp_path):
    command = (EXPORTER,)
    if os.geteuid() == 0:  # Root reads anything, unless it gives up the right to.
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv when run as root")
        command = ("setpriv", "--bounding-set=-dac_override,-dac_read_search", EXPORTER)
    noise = random.Random(1).randbytes(100_000)
    closed = append(tmp_path / "closed.log", timeout_line(0))
    closed.chmod(0)
    append(tmp_path / "binary.log", noise)
    append(tmp_path / "latin.log", "époque 1\n".encode("latin-1") + timeout_line(1).encode())
    append(tmp_path / os.fsdecode(b"odd\xff\nname.log"), timeout_line(2))
    with Daemon("--logs", tmp_path, command=command) as daemon:
        daemon.wait_for(lambda metrics: timeouts(metrics) == 2 and "closed.log" in daemon.log, "the readable logs")
        daemon.wait_for(lambda metrics: is_up(metrics) == 0, "the collector to be down")
        append(tmp_path / "binary.log", noise + b"\n" + timeout_line(3).encode())
        closed.chmod(0o644)
        metrics = daemon.wait_for(lambda metrics: timeouts(metrics) == 4 and is_up(metrics), "recovery")
        dropped = metrics.by("reason", "nccl_exporter_dropped_total", collector="logs")
        assert {reason: count for reason, count in dropped.items() if count} == {
            "unreadable": 1,
            "binary": 1,
            "not_utf8": 1,
        }
        assert [daemon.log.count(text) for text in ("binary data", "not UTF-8", "Traceback")] == [1, 1, 0]


def test_nothing_is_lost_or_doubled_across_the_kubelets_rotation(tmp_path):
    log = append(tmp_path / "team_train-0_5f2c/main/0.log", "")
    with Daemon("--logs", tmp_path) as daemon:
        daemon.wait_for(lambda metrics: metrics.value("nccl_exporter_log_files") == 1, "the log")
        for rank in range(0, 8, 2):
            append(log, f"2026-01-01T00:00:00.1Z stderr F {timeout_line(rank)}")
            rotated = log.rename(f"{log}.20260101-00000{rank}")
            append(rotated, f"2026-01-01T00:00:00.2Z stderr F {timeout_line(rank + 1)}")
            append(log, "")
        size = sum(path.stat().st_size for path in log.parent.iterdir())
        metrics = daemon.wait_for(lambda metrics: metrics.value("nccl_exporter_log_read_bytes_total") >= size, "all")
        assert metrics.value("nccl_exporter_log_read_bytes_total") == size
        assert metrics.by("rank", "nccl_watchdog_timeouts_total") == {str(rank): 1 for rank in range(8)}


def test_a_flood_does_not_hold_up_another_file(tmp_path):
    calm = append(tmp_path / "calm.log", "")
    flood = append(tmp_path / "flood", "".join(timeout_line(0, seq) for seq in range(4000)) * 100)
    with Daemon("--logs", f"{tmp_path}/*.log") as daemon:
        daemon.wait_for(lambda metrics: metrics.value("nccl_exporter_log_files") == 1, "the log")
        flood.touch()
        flood = flood.rename(tmp_path / "flood.log")
        daemon.wait_for(lambda metrics: timeouts(metrics, rank="0"), "the flood to start")
        append(calm, timeout_line(1))
        metrics = daemon.wait_for(lambda metrics: timeouts(metrics, rank="1"), "the calm file")
        assert metrics.value("nccl_exporter_log_read_bytes_total") < flood.stat().st_size
    flood.unlink()


def test_a_low_descriptor_limit_keeps_the_newest_logs_and_the_server(tmp_path):
    for number in range(300):
        os.utime(append(tmp_path / f"old-{number}.log", "old\n"), (number, number))
    with Daemon("--logs", tmp_path, command=("sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", EXPORTER)) as daemon:
        daemon.wait_for(lambda metrics: metrics.value("nccl_exporter_log_files") == 64, "the cap")
        append(tmp_path / "new.log", timeout_line(0))
        daemon.wait_for(lambda metrics: timeouts(metrics) and is_up(metrics), "the new log")


def test_a_hung_mount_is_reported_and_holds_up_nothing_else(tmp_path):
    (tmp_path / "nfs").mkdir()
    under_hung_mount = (sys.executable, hung_mount.__file__, str(tmp_path / "nfs"))
    trial = subprocess.run([*under_hung_mount, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(trial.stderr.splitlines()[-1])
    with Daemon("--logs", tmp_path, "--logs", tmp_path / "nfs/a.log", command=(*under_hung_mount, EXPORTER)) as daemon:
        daemon.wait_for(lambda metrics: "may be hung" in daemon.log and is_up(metrics) == 0, "the hang to be noticed")
        append(tmp_path / "later/b.log", timeout_line(0))
        daemon.wait_for(timeouts, "the local log")
        assert daemon.stop() == 0


def test_a_read_that_hangs_holds_up_no_other_device(tmp_path, monkeypatch):
    stuck, answer = append(tmp_path / "stuck.log", timeout_line(0)), threading.Event()
    real_pread = os.pread

    def pread(fd, *rest):
        if os.readlink(f"/proc/self/fd/{fd}") == str(stuck):
            answer.wait()
        return real_pread(fd, *rest)

    def ranks():
        return [line.rank for event in list(events) if isinstance(event, LogRead) for line in event.events]

    def healthy():
        return [event.up for event in list(events) if isinstance(event, CollectorHealth)][-1:]

    monkeypatch.setattr(os, "pread", pread)
    monkeypatch.setattr(worker_thread, "HUNG_SECONDS", 0.1)
    events, stop, source = [], threading.Event(), LogSource([str(stuck)])
    thread = threading.Thread(target=source.run, args=(events.append, stop))
    thread.start()
    try:
        wait_until(lambda: healthy() == [False], "the hang to be noticed")
        with open(os.memfd_create("another device"), "w", buffering=1) as elsewhere:
            elsewhere.write(timeout_line(1))
            source.follow([process_log(elsewhere)])
            assert wait_until(ranks, "the other device") == [1]
        answer.set()
        wait_until(lambda: ranks() == [1, 0] and healthy() == [True], "recovery")
    finally:
        answer.set()
        stop.set()
        thread.join()
    wait_until(lambda: not open_under(tmp_path), "the logs to be closed")


def test_inotify_finds_a_new_log_long_before_the_timer(tmp_path, monkeypatch):
    monkeypatch.setattr(searcher, "_FASTEST_SEARCH_SECONDS", 600)
    monkeypatch.setattr(searcher, "_SLOWEST_SEARCH_SECONDS", 600)
    events, stop = [], threading.Event()
    thread = threading.Thread(target=LogSource([str(tmp_path)]).run, args=(events.append, stop))
    thread.start()
    try:
        for number in range(3):
            append(tmp_path / f"pod-{number}/main/0.log", timeout_line(number))
            wait_until(lambda number=number: sum(isinstance(event, LogRead) for event in events) > number, "the log")
    finally:
        stop.set()
        thread.join()


def test_an_error_at_torchruns_exit_barrier_is_no_failure(tmp_path):
    with Daemon("--logs", tmp_path) as daemon:
        daemon.wait_for(is_up, "the source")
        append(tmp_path / "ended.log", "step 7 loss 1.5\n" + STORE_LOST + at_the_barrier())
        metrics = daemon.wait_for(lambda metrics: metrics.value("nccl_training_step") == 7, "the log")
        assert [sample.name for sample in metrics.samples if "failure" in sample.name] == []
