"""GPU metrics through the real daemon."""

import time
from pathlib import Path

from lab.daemon import Daemon
from lab.fake_nvml import FakeNvml
from lab.servers import wait_until


def nvml_up(metrics):
    return metrics.value("nccl_exporter_collector_up", collector="nvml")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def test_faults_a_release_and_a_hung_call(tmp_path):
    nvml, release = FakeNvml(tmp_path / "nvml"), tmp_path / "release"
    with Daemon("--nvml.interval=1s", f"--nvml.release-file={release}", collectors=["nvml"], env=nvml.env) as daemon:
        metrics = daemon.wait_for(nvml_up, "NVML")
        assert metrics.by("uuid", "nccl_gpu_power_watts") == {nvml.uuid(gpu): 612.5 for gpu in range(8)}

        nvml.raise_xid(5, 79)
        nvml.lose(5)
        daemon.wait_for(lambda m: m.value("nccl_gpu_lost", uuid=nvml.uuid(5)), "the lost GPU")
        daemon.wait_for(lambda m: m.value("nccl_gpu_xid_errors_total", gpu="5", xid="79") == 1, "the Xid")

        release.touch()
        metrics = daemon.wait_for(lambda m: not nvml_up(m), "the release")
        assert metrics.value("nccl_exporter_collector_expected", collector="nvml") == 0
        assert has_ended(nvml.client_pid)
        nvml.lose(5, lost=False)
        release.unlink()
        daemon.wait_for(lambda m: nvml_up(m) and m.value("nccl_gpu_lost", uuid=nvml.uuid(5)) == 0, "the reset GPU")

        nvml.hang()
        hung = time.monotonic()
        metrics = daemon.wait_for(lambda m: not nvml_up(m), "the hang to show")
        assert time.monotonic() - hung < 30
        assert metrics.value("nccl_exporter_collector_expected", collector="nvml") == 1
        assert metrics.select("nccl_gpu_power_watts") == []

        daemon.process.kill()
        wait_until(lambda: has_ended(nvml.client_pid), "the hung child to follow its parent", timeout=15)


def test_stopping_the_daemon_closes_the_driver(tmp_path):
    nvml = FakeNvml(tmp_path)
    with Daemon(f"--nvml.library={nvml.library}", collectors=["nvml"]) as daemon:
        daemon.wait_for(nvml_up, "NVML")
        assert daemon.stop() == 0
    wait_until(lambda: nvml.closes == 1, "nvmlShutdown", timeout=15)


def test_with_no_driver_the_daemon_runs_on_and_says_so_once(tmp_path):
    with Daemon(f"--nvml.library={tmp_path}/none.so", f"--path.sysfs={tmp_path}", collectors=["nvml"]) as daemon:
        metrics = daemon.wait_for(lambda m: m.value("nccl_exporter_collector_expected", collector="nvml") == 0, "NVML")
        assert nvml_up(metrics) == 0
        assert daemon.stop() == 0
        assert daemon.log.count("cannot open NVML") == 1
