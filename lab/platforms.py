"""What a drill's job runs on: gloo, PyTorch's NCCL process group over the stand-in, or real GPUs.

An instance serves one job, and gives what that job and its daemons must be started with.
"""

import functools
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from lab import stand_in
from lab.daemon import LIVE_COLLECTORS
from lab.fake_nvml import FakeNvml

# The Python that runs the ranks. It needs torch, and nothing of this project.
TORCH_PYTHON = os.environ.get("TORCH_PYTHON") or sys.executable
_ASK_VERSION = "import importlib.metadata as m; print(m.version('torch'))"


@functools.cache
def torch_version():
    """Of the jobs' PyTorch. It is empty where there is none."""
    said = subprocess.run([TORCH_PYTHON, "-c", _ASK_VERSION], capture_output=True, text=True, check=False).stdout
    return tuple(int(part) for part in said.split(".")[:2] if part)


def on_nccl2():
    """Whether "nccl" means the new backend."""
    is_opted_out = torch_version() == (2, 15) and os.environ.get("TORCH_DIST_USE_NCCL2") == "0"
    return torch_version() >= (2, 15) and not is_opted_out


def nccl_backend():
    """For a title."""
    return "nccl2" if on_nccl2() else "the old NCCL backend"


class Gloo(ExitStack):
    name = backend = "gloo"
    side_by_side = 6

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        self.env = {}

    @staticmethod
    def why_unavailable():
        return None

    def daemon_options(self, gpus=None, procfs="/proc"):
        """For `Daemon`, on a node that has these GPUs and this view of processes."""
        return {"collectors": LIVE_COLLECTORS}


class StandIn(Gloo):
    name, backend = "stand-in", "nccl"

    @staticmethod
    def why_unavailable():
        # PyPI's builds use CUDA 13 from this release on.
        return (
            "the NCCL stand-in needs torch 2.11 or later" if torch_version() < (2, 11) else stand_in.why_unavailable()
        )

    def __init__(self, folder):
        super().__init__(folder)
        self.shared = self.folder / "gpus"
        self.env = stand_in.environment(self.shared)
        self.nvml_of_gpu = {}

    def daemon_options(self, gpus=range(stand_in.GPUS), procfs="/proc"):
        nvml = FakeNvml(self.folder / f"nvml-{gpus[0]}")
        self.nvml_of_gpu |= dict.fromkeys(gpus, nvml)
        self.enter_context(stand_in.NvmlFeeder(self.shared, nvml, gpus, procfs))
        return {"collectors": (*LIVE_COLLECTORS, "nvml"), "env": nvml.env}


class Gpu(Gloo):
    name, backend = "gpu", "nccl"
    side_by_side = 1  # Ranks that wait on a shared GPU keep it busy.

    @staticmethod
    @functools.cache
    def why_unavailable():
        check = [TORCH_PYTHON, "-c", "import torch; assert torch.cuda.is_available()"]
        if subprocess.run(check, capture_output=True).returncode:
            return f"needs an NVIDIA GPU, and a CUDA build of torch in {TORCH_PYTHON}"
        return None

    def daemon_options(self, gpus=None, procfs="/proc"):
        return {"collectors": (*LIVE_COLLECTORS, "nvml")}


PLATFORMS = {platform.name: platform for platform in (Gloo, StandIn, Gpu)}
