"""Builds the package, and installs it into an environment of its own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    call(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def install(package, folder):
    """Returns the installed command."""
    programs = folder / "venv/bin"
    call(sys.executable, "-m", "venv", "--without-pip", programs.parent, cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    call(*pip, "install", "--quiet", "--no-compile", package, cwd=folder)
    return programs / "nccl-exporter"
