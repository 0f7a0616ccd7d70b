"""The ways to install it, each into an empty environment, served from outside the checkout."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from lab.daemon import Daemon
from lab.fake_nvml import FakeNvml
from lab.installing import ROOT, call, install, wheel
from lab.responder import Responder
from nccl_exporter import __version__


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    clone = folder / "repository"
    shutil.copytree(ROOT / "exporter", clone / "exporter")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init", "-q"), ("add", "."), ("commit", "-qm", "test")):
        call(*git, *arguments, cwd=clone)
    return f"git+file://{clone}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_it_installs_and_serves(tmp_path, package):
    exporter, nvml = install(package(tmp_path), tmp_path), FakeNvml(tmp_path / "nvml", gpus=1)
    assert call(exporter, "--version", cwd=tmp_path) == f"nccl-exporter {__version__}\n"
    probe = call(exporter, "run", "--", "python3", "-c", "import sitecustomize as s; print(s.__file__)", cwd=tmp_path)
    assert probe.startswith(str(exporter.parents[1]))
    flags = ("--logs", ROOT / "tests/golden/pod.log")
    with Daemon(
        *flags, collectors=("logs", "nvml", "stacks"), command=[exporter], cwd=tmp_path, env=nvml.env
    ) as daemon:
        metrics = daemon.wait_for(
            lambda m: m.select("nccl_gpu_power_watts") and m.select("nccl_rank_exit_code"), "a GPU and a job"
        )
        listed = subprocess.run(
            [exporter, "inspect", f"--nodes={daemon.url}"], cwd=tmp_path, capture_output=True, text=True
        )
        assert (listed.returncode, "pod.log" in listed.stdout) == (1, True), listed
    assert metrics.value("nccl_exporter_collector_up", collector="stacks") == 1
    analysis = subprocess.run([exporter, "analyze", flags[1]], cwd=tmp_path, capture_output=True, text=True)
    assert analysis.stdout.startswith("FAILED"), analysis
    (tmp_path / "data").mkdir()
    with closing(sqlite3.connect(tmp_path / "data/incidents.db")) as db:
        db.executescript((ROOT / "tests/golden/responder-1.sql").read_text())
    with Responder(
        "http://127.0.0.1:9", tmp_path / "data", "--storage.retention.time=36500d", command=[exporter]
    ) as responder:
        assert [
            "rank 1 on llama-node-1" in responder.get(page).lower() for page in ("/?period=all", "/incidents/1")
        ] == [True] * 2
