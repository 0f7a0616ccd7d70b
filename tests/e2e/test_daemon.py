"""The daemon as a process: its whole output, its start and its end."""

import fcntl
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from lab.daemon import EXPORTER, Daemon
from lab.fake_nvml import FakeNvml
from lab.servers import fetch, free_port, wait_until
from lab.toolchain import require
from nccl_exporter import __version__
from nccl_exporter.collectors import COLLECTORS
from tests.support.ranks import Node

GOLDEN = Path(__file__).parents[1] / "golden"
VOLATILE = re.compile(
    r"(?m)^(process_\w+|nccl_exporter_time_seconds|nccl_exporter_collector_last_success_timestamp_seconds\S*) \S+$"
)


def assert_golden(text, name):
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).write_text(text)
    assert text == (GOLDEN / name).read_text(), "if the change is meant, run again with UPDATE_GOLDEN=1"


def assert_promtool_is_content(text):
    checked = subprocess.run([require("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_the_whole_page_for_a_failed_job_and_a_gpu(tmp_path):
    nvml = FakeNvml(tmp_path / "nvml", gpus=1)
    log = tmp_path / "pods/team_llama-0_0f3c5a1e-1111-2222-3333-444455556666/main/0.log"
    log.parent.mkdir(parents=True)
    log.write_bytes((GOLDEN / "pod.log").read_bytes())
    os.utime(log, (1_780_000_000, 1_780_000_000))
    flags = ("--logs", tmp_path / "pods", "--node.name=node-a")
    with Daemon(*flags, collectors=("logs", "nvml"), env=nvml.env) as daemon:
        text = daemon.wait_for(
            lambda m: (
                m.value("nccl_exporter_log_read_bytes_total") == log.stat().st_size
                and m.select("nccl_gpu_power_watts")
                and sum(m.by("collector", "nccl_exporter_collector_up").values()) == 2
            ),
            "the log and the GPU to be read",
        ).text
    assert_golden(VOLATILE.sub(r"\1 VOLATILE", text).replace(__version__, "VERSION"), "failed.prom")
    assert_promtool_is_content(text)


def test_the_whole_page_for_a_stall():
    node = Node()
    waiter, receiver, culprit = node.launch(3)
    node.tick(5)
    waiter.wait(), receiver.receive(2), culprit.pause()
    node.tick(12)
    text = node.scrape().text
    assert_golden(text.replace(__version__, "VERSION"), "stalled.prom")
    assert_promtool_is_content(text)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_with_no_driver_it_says_so_once_serves_and_stops_cleanly(number):
    usual = [name for name in COLLECTORS if name not in ("kernel", "processes", "kubernetes", "slurm")]
    with Daemon("--nvml.library=/nowhere/libnvidia-ml.so.1", "--nvml.interval=100ms", collectors=usual) as daemon:
        metrics = daemon.wait_for(lambda m: len(m.select("nccl_exporter_collector_up")) == len(usual), "each collector")
        assert metrics.value("nccl_exporter_collector_up", collector="nvml") == 0
        assert "No training job" in fetch(daemon.url)
        daemon.process.send_signal(number)
        assert daemon.process.wait(20) == 0
        assert daemon.log.count("collector nvml") == 1
        assert daemon.log.endswith(f"stopped by {number.name}\n")


def test_it_stops_although_nobody_reads_its_standard_error():
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    address = f"127.0.0.1:{free_port()}"
    command = [EXPORTER, f"--web.listen-address={address}", *(f"--no-collector.{name}" for name in COLLECTORS)]
    with open(reading), open(writing, "w"), subprocess.Popen(command, stderr=writing) as daemon:
        try:
            wait_until(lambda: fetch(f"http://{address}/metrics"), "a scrape")
            daemon.terminate()
            assert daemon.wait(20) == 0
        finally:
            daemon.kill()


def test_a_source_that_is_stuck_in_a_read_is_marked_down_alone(tmp_path):
    state = tmp_path / "class/infiniband/mlx5_0/ports/1/state"
    state.parent.mkdir(parents=True)
    os.mkfifo(state)
    with Daemon(f"--path.sysfs={tmp_path}", collectors=("infiniband", "logs", "probe", "stacks")) as daemon:
        metrics = daemon.wait_for(lambda m: m.select("nccl_exporter_collector_up", collector="infiniband"), "silence")
        assert "it has stopped answering" in fetch(f"{daemon.url}/status")
    assert metrics.by("collector", "nccl_exporter_collector_up") == {
        "infiniband": 0,
        "logs": 1,
        "probe": 1,
        "stacks": 1,
    }


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = subprocess.run([EXPORTER, "--web.listen-address", address], capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert line.startswith(f"nccl-exporter: cannot listen on {address}: Address already in use")


def test_doctor_names_what_needs_fixing(tmp_path):
    def doctor(folder):
        flags = [f"--no-collector.{name}" for name in COLLECTORS if name != "probe"]
        command = [EXPORTER, "doctor", *flags, f"--probe.dir={folder}", f"--web.listen-address=127.0.0.1:{daemon.port}"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    with Daemon() as daemon:
        good, bad = doctor(tmp_path), doctor(tmp_path / "missing")
    assert (good.returncode, bad.returncode) == (0, 1)
    assert f"Version {__version__} answers" in good.stdout
    assert re.search(r"FIX +probe .*missing: No such file", bad.stdout)
