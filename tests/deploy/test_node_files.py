"""The systemd unit and the Slurm TaskProlog."""

import shutil
import subprocess
from pathlib import Path

import pytest

from lab.toolchain import require

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


def systemd_root(root, drop_in=None, name="nccl-exporter.service"):
    """A root folder that holds the installed unit and the least that it depends on."""
    units = root / "etc/systemd/system"
    (units / "nccl-exporter.service.d").mkdir(parents=True)
    shutil.copy(DEPLOY / "systemd" / name, units)
    if drop_in:
        shutil.copy(DEPLOY / "systemd" / drop_in, units / "nccl-exporter.service.d")
    (units / "sysinit.target").write_text("[Unit]\nDescription=stand-in\n")
    (root / "opt/nccl-exporter/bin").mkdir(parents=True)
    (root / "opt/nccl-exporter/bin/nccl-exporter").touch(mode=0o755)
    return units / name


def analyze(root, *arguments):
    command = [
        require("systemd-analyze"),
        f"--root={root}",
        *arguments,
        *(unit.name for unit in root.glob("etc/systemd/system/*.service")),
    ]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize("options", [{}, {"drop_in": "kernel-log.conf"}, {"name": "nccl-responder.service"}])
def test_systemd_has_nothing_to_say_about_the_unit(tmp_path, options):
    unit = systemd_root(tmp_path, **options)
    assert analyze(tmp_path, "verify") == (0, "")
    unit.write_text(unit.read_text().replace("ProtectHome", "ProtectHouse"))
    assert "ProtectHouse" in analyze(tmp_path, "verify")[1]


@pytest.mark.parametrize("name", ["nccl-exporter.service", "nccl-responder.service"])
def test_systemd_rates_the_unit_as_hardened(tmp_path, name):
    systemd_root(tmp_path, name=name)
    status, report = analyze(tmp_path, "security", "--offline=true", "--threshold=30")
    assert status == 0, report


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "export PYTHONPATH={probe}\n"),
        ({"PYTHONPATH": "/my code:$(id):%s\\n"}, "export PYTHONPATH={probe}:/my code:$(id):%s\\n\n"),
        ({"PYTHONPATH": "/first:{probe}"}, ""),
        ({"PYTHONPATH": "/a\nexport X=1"}, ""),
        ({"NCCL_EXPORTER_PROBE": "0"}, ""),
        ({"NCCL_EXPORTER_PROBE_PATH": "{probe}/not-installed"}, ""),
    ],
    ids=["plain", "own-path", "twice", "newline", "opt-out", "not-installed"],
)
def test_the_task_prolog(tmp_path, environment, expected):
    (tmp_path / "sitecustomize.py").touch()
    environment = {"NCCL_EXPORTER_PROBE_PATH": "{probe}", "PATH": ""} | environment
    environment = {name: value.format(probe=tmp_path) for name, value in environment.items()}
    done = subprocess.run([DEPLOY / "slurm/task-prolog.sh"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, expected.format(probe=tmp_path), "")
