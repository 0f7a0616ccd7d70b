"""Runs PyTorch's real NCCL process group with no GPU, over a library that stands in for CUDA and NCCL."""

import fcntl
import hashlib
import importlib.util
import platform
import shutil
import subprocess
from collections import deque
from pathlib import Path
from typing import NamedTuple

from lab.background import Background
from lab.toolchain import TOOLS

HERE = Path(__file__).parent
GPUS = 8


def why_unavailable():
    if platform.machine() != "x86_64":
        return "the NCCL stand-in needs x86-64"
    if not shutil.which("c++"):
        return "the NCCL stand-in needs a C++ compiler"
    return None


def library():
    """Built at first use, against the CUDA and NCCL headers that torch's wheels bring."""
    sources = sorted(HERE.glob("*.cpp"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (*sources, HERE / "device.h"))).hexdigest()
    target = TOOLS / f"libstandin-{digest[:12]}.so"
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / "stand-in.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            nvidia = Path(next(iter(importlib.util.find_spec("nvidia").submodule_search_locations)))
            headers = [f"-isystem{nvidia / package / 'include'}" for package in ("cu13", "nccl")]
            flags = ["-std=c++17", "-O1", "-g", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
            subprocess.run(["c++", *flags, *headers, "-o", target.with_suffix(".new"), *sources, "-ldl"], check=True)
            target.with_suffix(".new").rename(target)
    return target


def environment(folder):
    """For the processes of one job. Waiting ranks sleep instead of spinning, since drills share few cores."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return {"LD_PRELOAD": str(library()), "STANDIN_DIR": str(folder), "STANDIN_BLOCKING_SYNC": "1"}


class Context(NamedTuple):
    pid: int
    gpu: int
    thread: str  # the name of the one that opened it


def contexts(folder):
    path = Path(folder, "contexts")
    lines = [line.split(" ", 2) for line in path.read_text().splitlines()] if path.exists() else []
    return [Context(int(pid), int(gpu), thread) for pid, gpu, thread in lines]


class NvmlFeeder(Background):
    """Tells a fake NVML each GPU's processes, and the share of the last second in which a kernel ran."""

    def __init__(self, folder, nvml, gpus, procfs):
        super().__init__()
        self._folder, self._nvml, self._procfs = Path(folder), nvml, Path(procfs)
        self._samples = {gpu: deque(maxlen=10) for gpu in gpus}

    def run(self):
        while not self._done.wait(0.1):
            opened = contexts(self._folder)
            for gpu, samples in self._samples.items():
                pids = [each.pid for each in opened if each.gpu == gpu and (self._procfs / str(each.pid)).exists()]
                samples.append(bool(pids) and any((self._folder / f"busy.{gpu}").read_bytes()))
                self._nvml.set(gpu, utilization=10 * sum(samples))
                self._nvml.set_pids(gpu, pids)
