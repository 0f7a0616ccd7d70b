"""`nccl-exporter selftest`, from a wheel that is installed outside the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from lab import stand_in
from lab.fake_nvml import FakeNvml
from lab.installing import install, wheel
from lab.platforms import TORCH_PYTHON, Gloo, StandIn, on_nccl2
from lab.servers import wait_until

CHECKS = {
    "sequence_numbers",
    "nvml",
    "sleeping_rank",
    "odd_call",
    "latency",
    "hung_kernel",
    "watchdog_timeout",
    "step_time",
}
NEED_TWO_RANKS = {"sleeping_rank", "odd_call"}


@pytest.fixture(scope="module")
def exporter(tmp_path_factory, request):
    if "gpu" in request.config.getoption("markexpr").split(" and "):
        return Path(sys.executable).with_name("nccl-exporter")  # A GPU node may have no network.
    folder = tmp_path_factory.mktemp("installed")
    return install(wheel(folder), folder)


class Selftest(subprocess.Popen):
    """It has an empty folder as its home, its working folder and its place for temporary files."""

    def __init__(self, exporter, folder, *flags, env=None):
        self.home, self.mark = folder / "home", os.urandom(8).hex()
        self.home.mkdir()
        env = {**os.environ, "HOME": str(self.home), "TMPDIR": str(self.home), "MARK": self.mark, **(env or {})}
        command = [exporter, "selftest", f"--python={TORCH_PYTHON}", *flags]
        super().__init__(command, cwd=self.home, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def processes(self):
        """Those that it started bear its mark."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self.mark.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def results(self):
        output, progress = self.communicate()
        report = json.loads(output)
        assert (list(self.home.iterdir()), self.processes()) == ([], [])
        assert f"[{len(CHECKS)}/{len(CHECKS)}]" in progress, (report, progress)
        return report, {check["name"]: check["result"] for check in report["checks"]}


def test_every_check_that_the_machine_allows_passes_and_nothing_is_left(platform, exporter, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": ""} if platform is Gloo else dict(platform(tmp_path).env)
    if platform.name == "stand-in":
        env |= FakeNvml(tmp_path / "nvml", gpus=stand_in.GPUS).env
    selftest = Selftest(exporter, tmp_path, "--format=json", env=env)
    report, results = selftest.results()
    skipped = {0: {"nvml", "hung_kernel"}, 1: NEED_TWO_RANKS}.get(report["gpus"], set())
    assert results == {name: "skipped" if name in skipped else "passed" for name in CHECKS}, str(report)
    implementation = "nccl2" if platform.backend == "nccl" and on_nccl2() else platform.backend
    assert (selftest.returncode, report["backend"], report["implementation"]) == (0, platform.backend, implementation)


def test_itself_does_what_one_gpu_allows(exporter, tmp_path):
    if reason := StandIn.why_unavailable():
        pytest.skip(reason)
    # The stand-in always has 8.
    code = "import runpy, sys, torch; torch.cuda.device_count = lambda: 1; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {TORCH_PYTHON} -c "{code}" "$@"\n')
    python.chmod(0o755)
    env = StandIn(tmp_path).env | FakeNvml(tmp_path / "nvml", gpus=1).env
    report, results = Selftest(exporter, tmp_path, f"--python={python}", "--format=json", env=env).results()
    assert results == {name: "skipped" if name in NEED_TWO_RANKS else "passed" for name in CHECKS}, str(report)


def test_itself_fails_when_the_probe_is_broken(exporter, tmp_path):
    """This probe runs, and counts one collective too few."""
    [installed] = exporter.parents[1].glob("lib/*/site-packages/nccl_probe")
    source = shutil.copytree(installed, tmp_path / "broken/nccl_probe") / "sitecustomize.py"
    assert source.read_text().count('"completed": self.completed') == 1
    source.write_text(
        source.read_text().replace('"completed": self.completed', '"completed": (self.completed or 1) - 1')
    )
    selftest = Selftest(exporter, tmp_path, env={"PYTHONPATH": str(tmp_path / "broken"), "CUDA_VISIBLE_DEVICES": ""})
    output, _ = selftest.communicate()
    [row] = [line for line in output.splitlines() if "sequence_numbers" in line]
    assert (selftest.returncode, row.split()[0], output.startswith("Backend gloo")) == (1, "failed", True), output
    assert "rank 0 completed [152, 51] collectives, and the daemon gives [151, 50]" in row


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_itself_leaves_no_process_when_it_is_ended(exporter, tmp_path, number):
    with Selftest(exporter, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}) as selftest:
        wait_until(lambda: len(selftest.processes()) >= 6, "its daemon and ranks", 120)
        selftest.send_signal(number)
        selftest.communicate()
    wait_until(lambda: not selftest.processes(), "every process to end")
    assert number == signal.SIGKILL or list(selftest.home.iterdir()) == []


@pytest.mark.parametrize(
    ("python", "reason"), [("/nonexistent", "is not a program"), (None, "No module named 'torch'")]
)
def test_itself_says_why_it_could_not_run(exporter, tmp_path, python, reason):
    selftest = Selftest(exporter, tmp_path, f"--python={python or exporter.with_name('python')}", "--format=json")
    output, errors = selftest.communicate()
    assert (selftest.returncode, reason in json.loads(output)["error"], reason in errors) == (2, True, True)
