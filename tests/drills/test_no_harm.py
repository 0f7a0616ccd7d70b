"""A job cannot tell that the probe is there: not by its output, its exit code or its response to signals."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import stand_in
from lab.daemon import EXPORTER
from lab.jobs import TRAINING
from lab.platforms import TORCH_PYTHON

PROBED = (EXPORTER, "run", "--")
ENV = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "default",
}
# For each: the change to torch, and the probe's environment.
TROUBLES = {
    "none": ("plain", {"NCCL_EXPORTER_PROBE_DIR": "{folder}/shared"}),
    "timing": ("plain", {"NCCL_EXPORTER_TIMING": "1"}),
    "full disk": ("full", {"NCCL_EXPORTER_PROBE_DIR": "{folder}/shared"}),
    "read-only disk": ("plain", {"NCCL_EXPORTER_PROBE_DIR": "/proc/self"}),
    "a changed signature": ("raises", {"NCCL_EXPORTER_PROBE_DIR": "{folder}/shared"}),
    "a changed schema": ("garbage", {}),
    "a removed function": ("missing", {}),
}
SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGALRM")
# Tests that were started with `&` or by nohup ignore some of them, and a rank would inherit that.
DEFAULT_SIGNALS = ("env", f"--default-signal={','.join(SIGNALS)}")


def run_awkward(platform, folder, prefix=(), change="plain", env=None):
    """Both ranks' output, without the times of PyTorch's own log lines, and exit status."""
    (folder / "shared").mkdir(parents=True)
    env = {**ENV, **platform(folder).env, **{name: value.format(folder=folder) for name, value in (env or {}).items()}}
    command = [*DEFAULT_SIGNALS, *prefix, TORCH_PYTHON, TRAINING / "awkward.py", platform.backend, change, folder]
    ranks = [
        subprocess.Popen(
            command, env={**env, "RANK": str(rank)}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    return [
        (*(re.sub(r"\[([WE])\d+ [\d:.]+ ", r"[\1 ", text) for text in rank.communicate(timeout=400)), rank.returncode)
        for rank in ranks
    ]


@pytest.fixture(scope="module")
def runs(platform, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    with ThreadPoolExecutor(min(platform.side_by_side, 4)) as pool:
        alone = pool.submit(run_awkward, platform, folder / "alone")
        probed = {
            name: pool.submit(run_awkward, platform, folder / name, PROBED, *how) for name, how in TROUBLES.items()
        }
    return folder, alone.result(), {name: run.result() for name, run in probed.items()}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_the_same_losses_output_and_exit_code_and_no_files_or_contexts_left(platform, runs, trouble):
    folder, alone, probed = runs
    assert "second " in alone[0][0]
    assert ("contexts []" in alone[0][0]) == (platform.backend == "gloo")
    assert "the job's own error" in alone[0][1]
    assert probed[trouble] == alone
    assert list((folder / trouble / "shared").iterdir()) == []
    opened = [
        sorted(context[1:] for context in stand_in.contexts(folder / name / "gpus")) for name in (trouble, "alone")
    ]
    assert opened[0] == opened[1]  # Only the stand-in tells which thread opened each.


def test_the_same_response_to_signals(platform, tmp_path):
    with ThreadPoolExecutor(min(platform.side_by_side, 4)) as pool:
        # The two ranks of each run get one signal each.
        runs = {
            (pair, bool(prefix)): pool.submit(run_awkward, platform, tmp_path / f"{pair}{len(prefix)}", prefix, pair)
            for pair in (",".join(SIGNALS[:2]), ",".join(SIGNALS[2:]))
            for prefix in ((), PROBED)
        }
    alone, probed = (
        [rank for (_, on), run in runs.items() if on == wanted for rank in run.result()] for wanted in (False, True)
    )
    assert [status for _, _, status in alone] == [-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, 3]
    assert probed == alone
