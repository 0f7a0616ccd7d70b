"""The NVML reader against a real driver, with nvidia-smi as the second opinion."""

import shutil
import subprocess

import pytest

from lab.platforms import TORCH_PYTHON, Gpu
from nccl_exporter.sources.nvml import NvmlSource, read_once
from tests.support.gpu_sources import Running

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="no NVIDIA driver here")]


def smi(field):
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()


def test_identity_and_units_agree_with_nvidia_smi():
    gpus = read_once(timeout=120)
    assert [gpu.uuid for gpu in gpus] == smi("uuid")
    assert [gpu.model for gpu in gpus] == smi("name")
    assert [gpu.pci_bus_id for gpu in gpus] == [address[4:-2].lower() for address in smi("pci.bus_id")]
    assert [gpu.memory_total_bytes / 2**20 for gpu in gpus] == pytest.approx([*map(float, smi("memory.total"))], abs=1)
    assert [gpu.power_limit_watts for gpu in gpus] == pytest.approx([*map(float, smi("enforced.power.limit"))], abs=1)
    assert [gpu.temperature_celsius for gpu in gpus] == pytest.approx([*map(float, smi("temperature.gpu"))], abs=15)
    assert not any(gpu.lost for gpu in gpus)


def test_a_process_on_the_gpu_is_listed():
    if reason := Gpu.why_unavailable():
        pytest.skip(reason)
    code = "import torch; held = torch.ones(2**28, dtype=torch.uint8, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([TORCH_PYTHON, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        used = [gpu for gpu in read_once(timeout=120) if user.pid in gpu.pids]
        user.communicate(b"\n")
    assert used, "NVML does not list that process: an older driver needs the host's PID namespace"
    assert used[0].memory_used_bytes >= 2**28


def test_the_source_polls_with_no_failed_call_and_lets_go(tmp_path):
    release = tmp_path / "release"
    with Running(NvmlSource(interval=0.5, release_file=str(release))) as running:
        running.wait_for_health(True)
        release.touch()
        running.wait_for_health(False, "released")
    assert running.dropped == []
