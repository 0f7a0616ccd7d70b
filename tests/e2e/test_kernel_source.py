"""The kernel source, on files and FIFOs in the format of /dev/kmsg."""

import os
import time

import pytest

from nccl_exporter.sources import kernel
from tests.support.gpu_sources import Running, value

XID = "NVRM: Xid (PCI:0000:1a:00): {}, pid=7, name=python, text"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(kernel, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(kernel, "RETRY_SECONDS", 0.02)


def record(sequence, message, age=0.0):
    return f"4,{sequence},{int((time.monotonic() - age) * 1e6)},-;{message}\n SUBSYSTEM=pci\n".encode()


def test_old_records_keep_their_time_and_a_rerun_counts_nothing_twice(tmp_path):
    path = tmp_path / "kmsg"
    path.write_bytes(
        record(1, XID.format(62), age=20) + record(2, "Out of memory: Killed process 9 (python) x", age=10)
    )
    written = time.time()
    source = kernel.KernelSource(str(path))
    with Running(source) as running:
        running.wait_for("nccl_node_oom_kills_total", 1)
    assert value(running.view, "nccl_gpu_last_xid_timestamp_seconds", xid="62") == pytest.approx(written - 20, abs=2)
    assert value(running.view, "nccl_node_last_oom_kill_timestamp_seconds") == pytest.approx(written - 10, abs=2)

    path.write_bytes(path.read_bytes() + record(3, XID.format(48)))
    with Running(source) as running:
        running.wait_for("nccl_gpu_xid_errors_total", 1, xid="48")
    assert len(running.view.xids) == 1


def test_follows_a_fifo_through_junk_and_split_records(tmp_path):
    path = tmp_path / "kmsg"
    with Running(kernel.KernelSource(str(path))) as running:
        running.wait_for_health(False, "No such file")
        assert running.health.expected
        os.mkfifo(path)
        running.wait_for("nccl_node_oom_kills_total", 0)
        with open(path, "wb", buffering=0) as fifo:
            fifo.write(b"\xff" * 200_000 + b"\n")
            for byte in record(1, XID.format(79)):
                fifo.write(bytes([byte]))
        running.wait_for("nccl_gpu_xid_errors_total", 1, xid="79", xid_severity="critical")
    assert running.health.up
    assert {dropped.reason for dropped in running.dropped} == {"line_too_long"}


def test_a_folder_is_reported_not_raised(tmp_path):
    with Running(kernel.KernelSource(str(tmp_path))) as running:
        running.wait_for_health(False, "Is a directory")
    assert running.view.oom_kills is None
