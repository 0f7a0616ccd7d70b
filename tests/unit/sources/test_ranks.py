"""Finding ranks in a made-up /proc, and reading probe records that are not what they should be."""

import fcntl
import json
import os
import subprocess
import sys
import time
import zlib
from types import SimpleNamespace

import pytest

from nccl_exporter.events.base import CollectorHealth, Dropped
from nccl_exporter.events.ranks import Proof, RankGone, RankSeen
from nccl_exporter.events.schedulers import PodsScanned
from nccl_exporter.parsers.probe_record import parse_record
from nccl_exporter.sources.procfs import Procfs
from nccl_exporter.sources.ranks.folder import ProbeFolderSource
from nccl_exporter.sources.ranks.processes import ProcessSource
from nccl_exporter.sources.ranks.records import RecordReader
from tests.support.kubernetes_api import uid

RANK_ENV = "RANK=2\0WORLD_SIZE=4\0LOCAL_RANK=2\0HF_TOKEN=secret"


def framed(body, version=1):
    return b"nccl-probe %d %d %08x\n" % (version, len(body), zlib.crc32(body)) + body


def record(version=1, **fields):
    fields = {"pid": 7, "start_ticks": 1, "written": time.monotonic(), "rank": 2, "world_size": 4, **fields}
    return framed(json.dumps(fields).encode(), version)


class FakeProc:
    def __init__(self, root):
        self.root, self.events, self.followed = root, [], set()
        self.source = ProcessSource(str(root), follow_logs=self.followed.update)

    def add(self, pid, comm="python", parent=1, threads=(), env=RANK_ENV, start=500, cmdline="python", state="S"):
        folder = self.root / str(pid)
        for tid, name in enumerate((comm, *threads), pid):
            (folder / f"task/{tid}").mkdir(parents=True, exist_ok=True)
            (folder / f"task/{tid}/comm").write_text(name + "\n")
        (folder / "stat").write_text(f"{pid} ({comm}) {state} {parent} " + "0 " * 17 + f"{start} 0\n")
        for name, text in {"environ": env, "cmdline": cmdline, "cgroup": "0::/\n", "status": ""}.items():
            (folder / name).write_text(text)
        if not (folder / "fd").exists():
            (folder / "fd").mkdir()
            (folder / "ns").mkdir()
            (folder / "ns/mnt").symlink_to(os.readlink("/proc/self/ns/mnt"))
        return folder

    def look(self):
        self.events.clear()
        self.source.discover(self.events.append)
        self.source.look(self.events.append)
        return {event.process.pid: event.process for event in self.events if isinstance(event, RankSeen)}


@pytest.fixture
def proc(tmp_path):
    (tmp_path / "proc").mkdir()
    return FakeProc(tmp_path / "proc")


def reasons(events):
    return [event.reason for event in events if isinstance(event, Dropped)]


def test_ranks_are_told_from_launchers_workers_and_bystanders(proc):
    proc.add(10, "pt_elastic", threads=["pt_tcpstore_uv"])
    proc.add(20, "a) (b", parent=10, threads=["pt_gloo_runloop", "pt_nccl_watchdg"])
    proc.add(30, parent=10)
    proc.add(40, "pt_data_worker", parent=20)
    proc.add(50, parent=20)
    proc.add(60)
    proc.add(70, "gromacs", env="SLURM_PROCID=0\0SLURM_NTASKS=2")
    proc.add(80)
    proc.source.gpu_pids = {40, 50, 70, 80}
    found = proc.look()
    assert {pid: process.proof for pid, process in found.items()} == {
        20: Proof.BACKEND_THREADS,
        30: Proof.LAUNCHED,
        80: Proof.LAUNCHED,
    }
    assert (found[20].backend, found[20].env) == ("nccl", {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"})


def test_nothing_private_is_opened_of_a_process_that_does_not_train(proc, monkeypatch):
    proc.add(60, "postgres", threads=["writer"])
    opened, read = [], Procfs.read
    monkeypatch.setattr(Procfs, "read", lambda self, pid, name, *a: opened.append(name) or read(self, pid, name, *a))
    assert proc.look() == {}
    assert {name.rpartition("/")[2] for name in opened} == {"stat", "comm", "cgroup"}


def test_a_spawned_rank_is_not_given_its_nodes_number(proc):
    proc.add(20, threads=["pt_gloo_runloop"], env="RANK=0\0WORLD_SIZE=2", cmdline="python\0--multiprocessing-fork")
    assert proc.look() == {}
    assert reasons(proc.events) == ["rank_unknown"]


def test_a_reused_pid_is_an_exit(proc):
    proc.add(20, threads=["pt_gloo_runloop"])
    key = proc.look()[20].key
    proc.add(20, "sshd", start=900, env="")
    assert proc.look() == {}
    assert [event.key for event in proc.events if isinstance(event, RankGone)] == [key]


def test_a_missing_permission_is_reported(proc, monkeypatch):
    proc.add(20, threads=["pt_gloo_runloop"])
    read = Procfs.read

    def refuse(self, pid, name, *limit):
        if name == "environ":
            raise PermissionError
        return read(self, pid, name, *limit)

    monkeypatch.setattr(Procfs, "read", refuse)
    proc.look()
    (health,) = (event for event in proc.events if isinstance(event, CollectorHealth))
    assert (health.up, "SYS_PTRACE" in health.detail) == (False, True)


def test_only_a_regular_file_is_followed_as_a_log(proc, tmp_path):
    folder = proc.add(20, threads=["pt_gloo_runloop"])
    (tmp_path / "out").touch()
    os.mkfifo(tmp_path / "pipe")
    (folder / "fd/1").symlink_to(tmp_path / "out")
    (folder / "fd/2").symlink_to(tmp_path / "pipe")
    proc.look()
    assert [log.path for log in proc.followed] == [str(tmp_path / "out")]


def test_a_probe_descriptor_that_is_not_a_memory_file_is_not_opened(proc, tmp_path):
    folder = proc.add(20, threads=["pt_gloo_runloop", "nccl_probe:9"])
    os.mkfifo(tmp_path / "pipe")
    (folder / "fd/9").symlink_to(tmp_path / "pipe")
    assert proc.look()[20].proof is Proof.BACKEND_THREADS
    assert reasons(proc.events) == ["not_a_record_file"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (lambda: record()[:-3], "torn"),
        (lambda: record().replace(b'"rank": 2', b'"rank": 3'), "torn"),
        (lambda: record(torch="x" * 300_000), "too_large"),
        (lambda: record(version=2), "newer_version"),
        (lambda: record(pid=8), "stale"),
        (lambda: record(start_ticks=2), "stale"),
        (lambda: record(written=time.monotonic() + 1000), "stale"),
        (lambda: record(rank=4), "malformed"),
        (lambda: record(rank=-1), "malformed"),
        (lambda: record(progress=float("nan")), "malformed"),
        (lambda: record(groups=[{"name": "g", "torch_name": "g", "size": 1}] * 129), "malformed"),
        (lambda: framed(b'{"x":' + b"[" * 100_000), "malformed"),
        (lambda: b"root:x:0:0", "malformed"),
    ],
)
def test_a_bad_record_is_ignored_and_counted_once(tmp_path, data, reason):
    path, events = tmp_path / "record", []
    path.write_bytes(data())
    reader = RecordReader(os.open(path, os.O_RDONLY), "test", owner=(7, 1))
    assert [reader.read(events.append), reader.read(events.append)] == [None, None]
    assert reasons(events) == [reason]
    path.write_bytes(record())
    assert reader.read(events.append).rank == 2
    reader.close()


def test_a_version_1_record_stays_readable():
    """Probes on jobs that are running outlive an upgrade of the daemon. Never change this sample."""
    body = (
        b'{"pid":7,"start_ticks":1,"written":20.5,"rank":2,"world_size":4,"env":{"LOCAL_RANK":"2"},"rendezvous":null,'
        b'"ray":false,"backend":"nccl","gpu_uuid":"GPU-1","torch":"2.8.0","limit":null,"progress":9.5,"pauses":[4.0],'
        b'"communication_seconds":1.5,"groups":[{"name":"1@0","torch_name":"1","size":2,"enqueued":8,"completed":7}],'
        b'"timing_batch":1,"timings":[["all_reduce",64,0.01,"gpu_timing"]],"pending":[{"op":"all_reduce","timeout":600.0,'
        b'"group":"1@0","seq":8,"shape":"64 bytes"}],"stack":{"frames":[["t.py","f",3]],"words":["wait"],"blocked":true,'
        b'"interpreting":false},"work":{"cpu_seconds":1.0,"io_bytes":2},"added_later":1}'
    )
    parsed = parse_record(framed(body))
    assert (parsed.rank, parsed.groups[0].completed, parsed.pending[0].seq, parsed.stack.frames[0].line) == (2, 7, 8, 3)
    assert (parsed.progress, parsed.timings[0].method, parsed.work.io_bytes) == (9.5, "gpu_timing", 2)


def test_the_shared_folder_gives_the_pod_by_its_name_and_an_exit_by_the_lock(tmp_path):
    path = tmp_path / "uid-1" / "7.probe"
    path.parent.mkdir()
    path.write_bytes(record())
    hold = f"import fcntl; f = open({str(path)!r}, 'r+'); fcntl.lockf(f, {fcntl.LOCK_EX}); print(flush=True); input()"
    source, events = ProbeFolderSource(str(tmp_path)), []
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        source.look(events.append)
        holder.kill()
    source.look(events.append)
    seen, gone = (event for event in events if isinstance(event, RankSeen | RankGone))
    assert (seen.process.pod_uid, seen.record.rank, gone.key) == ("uid-1", 2, seen.process.key)
    os.utime(path, (0, 0))
    source.look(events.append)
    assert not path.exists()


def test_links_and_fifos_in_the_shared_folder_are_counted_once_and_never_followed(tmp_path):
    shared, outside = tmp_path / "shared", tmp_path / "outside"
    shared.mkdir(), outside.mkdir()
    (outside / "old.probe").write_bytes(record())
    os.utime(outside / "old.probe", (0, 0))
    (shared / "link.probe").symlink_to(outside / "old.probe")
    (shared / "uid").symlink_to(outside)
    os.mkfifo(shared / "pipe.probe")
    source, events = ProbeFolderSource(str(shared)), []
    source.look(events.append), source.look(events.append)
    assert reasons(events) == ["not_a_record_file"] * 2
    assert (outside / "old.probe").exists()


def test_a_source_line_is_never_read_through_a_link(tmp_path):
    root = tmp_path / "7/root"
    root.mkdir(parents=True)
    (root / "train.py").write_text("a\nwork.wait()\n")
    (tmp_path / "secret").write_text("secret\n")
    (root / "file").symlink_to(tmp_path / "secret")
    (root / "folder").symlink_to(tmp_path)
    procfs = Procfs(str(tmp_path))
    assert procfs.source_line(7, "/train.py", 2) == "work.wait()"
    for path in ("/file", "/folder/secret", "/../../secret"):
        with pytest.raises(OSError):  # noqa: PT011 - each is refused in its own way
            procfs.source_line(7, path, 1)


def test_each_scan_says_which_pods_it_saw_and_which_of_them_may_train(proc):
    processes = {"fluent-bit": (), "pt_elastic": (), "python": ("pt_nccl_watchdg",)}
    for number, (comm, threads) in enumerate(processes.items(), 10):
        folder = proc.add(10 * number, comm, threads=threads, env="")
        (folder / "cgroup").write_text(f"0::/kubepods/pod{uid(number)}/c\n")
    proc.look()
    [scan] = [event for event in proc.events if isinstance(event, PodsScanned)]
    assert (scan.in_sight, scan.may_train) == ({uid(10), uid(11), uid(12)}, {uid(11), uid(12)})


@pytest.mark.parametrize(
    ("progress", "calm_for", "scan_at", "has_timings", "is_watched", "look_at"),
    [
        (99.5, 2, 104.5, False, True, 102),
        (99.5, 60, 104.5, False, True, 102),
        (99.0, 2, 104.5, False, True, 101),
        (None, 2, 104.5, False, True, 101),
        (99.5, 0, 104.5, False, True, 101),
        (99.5, 2, 100.5, False, True, 101),
        (99.5, 2, 104.5, True, True, 101),
        (99.5, 2, 104.5, False, False, 101),
    ],
)
def test_a_look_is_left_out_only_where_it_could_show_nothing(
    proc, progress, calm_for, scan_at, has_timings, is_watched, look_at
):
    proc.add(20, threads=["pt_gloo_runloop"])
    proc.look()
    (tracked,) = proc.source._tracked.values()
    tracked.reader = SimpleNamespace(record=SimpleNamespace(progress=progress, timings=has_timings))
    tracked.exit_is_watched = is_watched
    proc.source.calm_for, proc.source._next_scan = calm_for, scan_at
    assert proc.source.next_look(100.01) == look_at
