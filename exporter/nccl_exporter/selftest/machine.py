"""Finds the Python to test, and what it offers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from nccl_exporter.config import UsageError
from nccl_exporter.selftest.jobs import Job, JobError

_MOST_RANKS = 4
_IMPORT_WITHIN = 90.0
_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"


class Machine(msgspec.Struct, frozen=True):
    python: str  # its version
    torch: str
    gpus: int
    gpu_model: str | None

    @property
    def backend(self) -> str:
        return "nccl" if self.gpus else "gloo"

    @property
    def ranks(self) -> int:
        return min(self.gpus or _MOST_RANKS, _MOST_RANKS)


def choose_python(named: str | None) -> str:
    """Without a name, the first of the PATH's and our own that has torch."""
    if named is not None:
        if found := shutil.which(named):
            return os.path.abspath(found)
        raise UsageError(f"--python: {named} is not a program")
    for python in filter(None, (shutil.which("python3"), shutil.which("python"), sys.executable)):
        if subprocess.run([python, "-c", _HAS_TORCH], capture_output=True, check=False).returncode == 0:
            return python
    raise UsageError("no Python with torch was found: name your jobs' own with --python")


def survey(python: str, folder: Path) -> Machine:
    with Job(python, folder, 1, {"NCCL_EXPORTER_PROBE": "0"}) as job:
        job.order("survey")
        try:
            return msgspec.convert(job.answers(_IMPORT_WITHIN)[0], Machine)
        except JobError as error:
            raise UsageError(f"{python} cannot run PyTorch: {error}") from None
