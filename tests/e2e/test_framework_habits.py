"""What frameworks do to a job, on real processes and without the frameworks. `make test-frameworks` has those."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from lab.daemon import EXPORTER, LIVE_COLLECTORS, Daemon
from lab.jobs import TRAINING
from lab.servers import free_port, sink, wait_until
from nccl_exporter.events.ranks import LoaderSeen, StackRequest, process_key
from nccl_exporter.sources.base import Focus
from nccl_exporter.sources.procfs import Procfs
from nccl_exporter.sources.ranks.output import Relayed
from nccl_exporter.sources.stacks import StackSource
from nccl_probe.probe_parts.sockets import own_sockets
from nccl_probe.probe_parts.traffic import Traffic


@contextmanager
def shell(command, folder, **env):
    with subprocess.Popen(
        ["bash", "-c", command],
        cwd=folder,
        env=os.environ | env,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Watched:
    def __init__(self, daemon, folder, name):
        self.daemon, self.folder, self.name = daemon, folder, name

    def wait_for(self, *states):
        expected = dict(enumerate(states))
        return self.daemon.wait_for(lambda metrics: metrics.states(self.name) == expected, expected, 180)

    def line_in(self, habit, state):
        """Rank 1's line, once it has held that state for some seconds."""
        self.wait_for("running", "running")
        (self.folder / "habit").write_text(habit)
        self.wait_for("waiting", state)
        for _ in range(4):
            time.sleep(1)
            metrics = self.daemon.scrape()
            assert metrics.states(self.name) == {0: "waiting", 1: state}, habit
        (self.folder / "habit").unlink()
        (line,) = metrics.by("frame", "nccl_halted_info", training_job=self.name)
        return line


def read_slowly(folder):
    with open(folder / "fifo", "rb", buffering=0) as fifo:
        while fifo.read(1 << 14):
            time.sleep(0.3 * (folder / "habit").exists())


@pytest.mark.parametrize(("launch", "probe"), [("spawn", True), ("spawn", False), ("lightning", False)])
@pytest.mark.torch
def test_transfers_are_work_and_a_hang_shows_the_line_of_its_thread_or_worker(tmp_path, launch, probe):
    name = f"habits-{os.urandom(3).hex()}"
    command = (
        f"{f'{EXPORTER} run --' * probe} {sys.executable} {TRAINING}/habits.py {launch} . 2>&1 | cat | tee job.log"
    )
    env = {"NCCL_EXPORTER_JOB": name, "FREE_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    os.mkfifo(tmp_path / "fifo")
    with sink() as port, Daemon("--stall.after=8s", "--stall.max=8s", collectors=LIVE_COLLECTORS) as daemon:
        (tmp_path / "port").write_text(str(port))
        with ThreadPoolExecutor() as pool, shell(command, tmp_path, **env):
            job = Watched(daemon, tmp_path, name)
            assert job.line_in("dataset", "stuck").endswith(" in __getitem__ (in a DataLoader worker)")
            if launch == "spawn":
                assert job.line_in("dead_socket", "stuck").endswith(" in dead_socket")
                assert job.line_in("upload" if probe else "download", "busy").endswith("load")
            else:
                pool.submit(read_slowly, tmp_path)
                assert job.line_in("long_write", "busy").endswith(" in long_write")
            assert daemon.scrape().select("nccl_job_unwatched_info", training_job=name) == []


@pytest.mark.torch
def test_status_and_doctor_say_that_a_job_whose_output_is_lost_cannot_be_watched(tmp_path):
    name = f"habits-{os.urandom(3).hex()}"
    env = {"NCCL_EXPORTER_JOB": name, "FREE_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with sink() as port, Daemon(collectors=LIVE_COLLECTORS) as daemon:
        (tmp_path / "port").write_text(str(port))
        with shell(f"{sys.executable} {TRAINING}/habits.py spawn . 2>&1 | cat; true", tmp_path, **env):
            daemon.wait_for(lambda m: m.value("nccl_job_unwatched_info", training_job=name, reason="no_log"), name, 180)
            address = f"--web.listen-address=127.0.0.1:{daemon.port}"
            status, doctor = (
                subprocess.run([EXPORTER, *words, address], capture_output=True, text=True).stdout
                for words in (["status"], ["doctor", "--no-collector.kernel", "--no-collector.nvml"])
            )
    assert "A hang would not be seen from this node: it has no probe, and its output leads to no file" in status
    assert any(line.startswith("FIX") and name in line for line in doctor.splitlines())


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("RANK | tee a.log b.log", {"a.log", "b.log"}),
        ("RANK 2>&1 | grep -v noise > a.log", {"a.log"}),
        ("exec > >(tee a.log); RANK; true", {"a.log"}),
        ("cp /bin/bash mpirun; ./mpirun -c '(RANK) > /dev/null; true' > a.log; true", {"a.log"}),
        ("sleep 99 | cat > other.log & RANK | cat 9> private.db", set()),
    ],
)
def test_output_is_followed_to_its_files_and_no_further(tmp_path, command, files):
    (tmp_path / "rank").write_text("echo $$ > pid\nexec sleep 99\n")
    with shell(command.replace("RANK", "sh rank"), tmp_path):
        pid = int(wait_until((tmp_path / "pid").read_text, "the rank"))

        def found():
            return {os.path.basename(log.path) for log in Relayed(Procfs(), pid).files()}

        wait_until(lambda: found() == files, found, 10)
        time.sleep(0.2)
        assert found() == files


def test_a_dead_worker_is_found():
    script = "import os, time\nif not os.fork():\n open('/proc/self/comm', 'w').write('pt_data_worker')\nelse:\n time.sleep(99)"
    source, stop, events = StackSource("/proc"), threading.Event(), []
    with subprocess.Popen([sys.executable, "-c", script]) as rank, ThreadPoolExecutor() as pool:
        key = process_key(rank.pid, Procfs().stat(rank.pid).start_ticks)
        pool.submit(source.run, events.append, stop)

        def has_died():
            source.steer(Focus({}, (), [StackRequest(key, rank.pid, stalled=False, of_workers=True)]))
            return LoaderSeen(key=key, has_died=True) in events

        try:
            wait_until(has_died, lambda: events)
        finally:
            stop.set()
            has_died()
            rank.kill()


def test_the_probe_counts_what_its_own_sockets_move():
    traffic = Traffic()
    traffic.total(own_sockets())
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as peer,
    ):
        client.sendall(bytes(30_000))
        peer.recv(30_000, socket.MSG_WAITALL)
        assert 30_000 <= traffic.total(own_sockets()) < 61_000
