"""The NVML source and its child, with the real pynvml over the fake library."""

import os
import signal
import time

import pytest

from lab import fake_nvml
from lab.fake_nvml import FakeNvml
from lab.servers import wait_until
from nccl_exporter.outputs.metrics.gpus import samples
from nccl_exporter.sources.nvml import NvmlSource, read_once, reader, source
from tests.support.gpu_sources import Running, series, value


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(source, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(source, "LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(source, "FIRST_RETRY_SECONDS", 0.2)


@pytest.fixture
def nvml(tmp_path):
    return FakeNvml(tmp_path / "nvml")


def watch(nvml, **options):
    return Running(NvmlSource(interval=0.05, library=nvml.library, **{"sysfs": str(nvml.folder), **options}))


def pci_device(sysfs, kind):
    device = sysfs / "bus/pci/devices/0000:1a:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text(f"{kind}\n")


@pytest.mark.parametrize("old_driver", [False, True])
def test_every_reading_arrives_in_base_units(tmp_path, old_driver):
    nvml = FakeNvml(tmp_path, old_driver=old_driver)
    nvml.set(1, throttle_reasons=0x1 | 0x40 | 0x80, recovery_action=4, pcie_replays=11, pcie_width=8)
    nvml.set(1, ecc_correctable=1, ecc_uncorrectable=2, lifetime_ecc_correctable=2**40, lifetime_ecc_uncorrectable=4)
    nvml.set(1, remapped_correctable=5, remapped_uncorrectable=6, remap_failed=1)
    nvml.set(1, replays_per_link=1, recoveries_per_link=2, crc_errors_per_link=3)
    nvml.set_pids(1, [30, 20])
    with watch(nvml) as running:
        running.wait_for_health(True)
    exported = [sample for sample in samples(running.view) if sample[2] is not None]
    assert len(exported) <= 380
    assert running.view.readings[1].pids == (20, 30)
    assert running.dropped == []
    assert {
        " ".join((metric.name.removeprefix("nccl_gpu_"), *labels[2:])).rstrip(): amount
        for metric, labels, amount in exported
        if labels[:2] == ("1", nvml.uuid(1))
    } == {
        "info NVIDIA H100 80GB HBM3 0000:2a:00 580.65.06": 1,
        "lost": 0,
        "recovery_action_info drain_and_reset": 1,
        "utilization_ratio": 0.97,
        "memory_utilization_ratio": 0.41,
        "memory_used_bytes": 60 * 2**30,
        "memory_capacity_bytes": 80 * 2**30,
        "power_watts": 612.5,
        "power_limit_watts": 700,
        "energy_joules_total": 9e6,
        "temperature_celsius": 64,
        "memory_temperature_celsius": 71,
        "clock_hertz sm": 1.98e9,
        "clock_hertz memory": 2.619e9,
        "throttled power_cap": 0,
        "throttled hw_slowdown": 0,
        "throttled sw_thermal": 0,
        "throttled hw_thermal": 1,
        "throttled power_brake": 1,
        "ecc_errors_total correctable": 1,
        "ecc_errors_total uncorrectable": 2,
        "lifetime_ecc_errors_total correctable": 2**40,
        "lifetime_ecc_errors_total uncorrectable": 4,
        "remapped_rows correctable": 5,
        "remapped_rows uncorrectable": 6,
        "row_remap_pending": 0,
        "row_remap_failed": 1,
        "pcie_replays_total": 11,
        "pcie_lanes": 8,
        "pcie_max_lanes": 16,
        "nvlinks_up": 18,
        "nvlinks_down": 0,
        "nvlink_errors_total replay": 18,
        "nvlink_errors_total recovery": 36,
        "nvlink_errors_total crc": 54,
        "nvlink_transmit_bytes_total": 5_120_000_000,
        "nvlink_receive_bytes_total": 6_144_000_000,
        "trouble row_remap_failed": 1,
        "trouble uncorrectable_ecc": 2,
        "trouble throttled hw_thermal": 1,
        "trouble throttled power_brake": 1,
    }


def test_what_is_unsupported_is_absent_and_no_fault(nvml):
    nvml.fail(0, *fake_nvml.READINGS, "pids", "xids")
    with watch(nvml) as running:
        running.wait_for_health(True)
    names = {metric.name for metric, labels, _ in samples(running.view) if labels[:1] == ("0",)}
    assert names == {"nccl_gpu_info", "nccl_gpu_lost"}
    assert running.dropped == []


def test_a_failing_call_is_counted_and_tried_again(nvml):
    with watch(nvml) as running:
        running.wait_for("nccl_gpu_nvlinks_down", 0, gpu="0")
        nvml.fail(0, "power_mw", "nvlinks_up", error=fake_nvml.TIMEOUT)
        running.wait_for("nccl_gpu_power_watts", None, gpu="0")
        running.wait_for("nccl_gpu_nvlinks_down", None, gpu="0")
        nvml.fail(0, "power_mw", error=0)
        running.wait_for("nccl_gpu_power_watts", 612.5, gpu="0")
    assert {dropped.reason for dropped in running.dropped} == {"call_failed"}


def test_nvlink_generations_mig_and_a_link_that_fails(nvml):
    nvml.set(0, replays_per_link=2)
    nvml.fail(1, "replays_per_link", "recoveries_per_link", "crc_errors_per_link")
    nvml.set(1, nvlink5_symbol_errors_per_link=1)
    nvml.set(2, mig=1, nvlinks_up=0)
    with watch(nvml) as running:
        running.wait_for_health(True)
        nvml.set(0, nvlinks_up=16)
        running.wait_for("nccl_gpu_nvlinks_down", 2, gpu="0")
    assert value(running.view, "nccl_gpu_nvlink_errors_total", gpu="0", kind="replay") == 36
    assert running.view.readings[1].nvlink_errors == {"recovery": 0, "symbol": 18}
    assert value(running.view, "nccl_gpu_nvlinks_down", gpu="2") is None


def test_a_lost_gpu_keeps_its_name_and_its_xid_and_spares_the_rest(nvml):
    with watch(nvml) as running:
        running.wait_for_health(True)
        nvml.lose(3)
        nvml.raise_xid(3, 79)
        nvml.fail(4, "utilization", error=fake_nvml.RESET_REQUIRED)
        running.wait_for("nccl_gpu_lost", 1, uuid=nvml.uuid(3))
        running.wait_for("nccl_gpu_xid_errors_total", 1, gpu="3", uuid=nvml.uuid(3), xid="79", xid_severity="critical")
        running.wait_for("nccl_gpu_recovery_action_info", 1, gpu="4", action="reset")

        os.kill(nvml.client_pid, signal.SIGKILL)
        running.wait_for_health(False, "ended with status -9")
        running.wait_for_health(True)
    assert [labels["uuid"] for labels, lost in series(running.view, "nccl_gpu_lost") if lost] == [nvml.uuid(3)]
    assert len(series(running.view, "nccl_gpu_power_watts")) == 7


def test_a_hung_reader_still_relays_xids_and_is_replaced_in_the_end(nvml, monkeypatch):
    with watch(nvml) as running:
        running.wait_for_health(True)
        first = nvml.client_pid
        monkeypatch.setattr(source, "HUNG_SECONDS", 1)
        nvml.hang()
        running.wait_for_health(False, "hung")
        assert running.view.readings == ()
        nvml.raise_xid(0, 119)
        running.wait_for("nccl_gpu_xid_errors_total", 1, xid="119")
        assert nvml.opens == 1

        monkeypatch.setattr(source, "REPLACE_SECONDS", 1)
        wait_until(lambda: nvml.client_pid != first, "a new reader")
        monkeypatch.setattr(source, "REPLACE_SECONDS", 60)
        assert not os.path.exists(f"/proc/{first}")
        nvml.hang(hung=False)
        running.wait_for_health(True)


def test_no_second_reader_starts_while_the_first_cannot_be_killed(nvml, monkeypatch):
    with watch(nvml) as running:
        running.wait_for_health(True)
        with monkeypatch.context() as patch:
            patch.setattr(reader.Reader, "alive", True)  # only a real driver can make a process unkillable
            os.kill(nvml.client_pid, signal.SIGTERM)
            running.wait_for_health(False, "stuck in the driver")
            assert (nvml.opens, nvml.closes) == (1, 1)
        running.wait_for_health(True)


def test_lets_go_of_the_driver_while_the_release_file_exists(nvml, tmp_path):
    release = tmp_path / "release"
    with watch(nvml, release_file=str(release)) as running:
        running.wait_for_health(True)
        release.touch()
        running.wait_for_health(False, "released")
        assert not running.health.expected
        assert not os.path.exists(f"/proc/{nvml.client_pid}")
        assert (nvml.opens, nvml.closes, running.view.readings) == (1, 1, ())
        release.unlink()
        running.wait_for_health(True)


@pytest.mark.parametrize("pci_class", [None, "0x060400"], ids=["no device", "an NVIDIA bridge"])
def test_with_no_gpu_it_is_quietly_down(nvml, pci_class):
    if pci_class:
        pci_device(nvml.folder, pci_class)
    nvml.fail_to_open()
    with watch(nvml) as running:
        running.wait_for_health(False, "Driver Not Loaded")
        time.sleep(4 * source.FIRST_RETRY_SECONDS)
    assert not running.health.expected
    assert nvml.opens == 1
    assert not os.path.exists(f"/proc/{nvml.client_pid}")


def test_with_a_gpu_and_no_driver_it_is_blind_until_the_driver_loads(nvml):
    pci_device(nvml.folder, "0x030200")
    nvml.fail_to_open()
    with watch(nvml) as running:
        running.wait_for_health(False, "Driver Not Loaded")
        assert running.health.expected
        nvml.fail_to_open(0)
        running.wait_for_health(True)


def test_read_once_takes_a_file_or_its_folder(nvml):
    nvml.lose(7)
    assert [gpu.uuid for gpu in read_once(nvml.library)] == [*map(nvml.uuid, range(7)), ""]
    assert read_once(str(nvml.folder))[7].lost
    assert nvml.closes == 2


def test_read_once_names_what_went_wrong(nvml, tmp_path):
    with pytest.raises(OSError, match=r"cannot open NVML: .*missing\.so.*No such file"):
        read_once(str(tmp_path / "missing.so"))
    nvml.set_count(1)
    nvml.fail(0, "handle", error=fake_nvml.NO_PERMISSION)
    with pytest.raises(OSError, match=r"no GPU .*Insufficient Permissions"):
        read_once(nvml.library)
    nvml.fail_to_open(fake_nvml.HANG)
    with pytest.raises(OSError, match="did not answer within 1 s"):
        read_once(nvml.library, timeout=1)
