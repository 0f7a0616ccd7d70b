"""A scanner that cannot be built must look like blindness, never like a healthy log or a failed job."""

import os
import subprocess

import pytest

from lab.daemon import EXPORTER, Daemon
from lab.log_lines import steps

# The compiler's child process is the only one that runs isolated.
STAND_INS = {
    "import": "raise ImportError('libhs is missing')",
    "compile": "import sys\nif sys.flags.isolated:\n    raise MemoryError('libhs is short of memory')",
}


@pytest.fixture(params=STAND_INS)
def broken(request, tmp_path):
    (tmp_path / "site/hyperscan").mkdir(parents=True)
    (tmp_path / "site/hyperscan/__init__.py").write_text(STAND_INS[request.param])
    (tmp_path / "job.log").write_text(steps(1, 3))
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_the_daemon_runs_with_its_log_collector_down(broken, tmp_path):
    with Daemon("--logs", tmp_path / "job.log", env=broken) as daemon:
        daemon.wait_for(lambda m: m.value("nccl_exporter_collector_up", collector="logs") == 0, "the collector down")
        daemon.wait_for(lambda _: "libhs is" in daemon.log, "the reason")
        assert daemon.scrape().value("nccl_exporter_collector_expected", collector="logs") == 1


def test_analyze_could_not_run(broken, tmp_path):
    command = [EXPORTER, "analyze", tmp_path / "job.log"]
    done = subprocess.run(command, env=os.environ | broken, capture_output=True, text=True)
    assert (done.returncode, done.stdout, "libhs is" in done.stderr) == (2, "", True), done.stderr
