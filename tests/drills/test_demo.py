"""`make demo`, with its real timings. It mostly waits, so it costs the other drills little."""

import os
import re
import subprocess
import sys

import pytest

from lab.installing import ROOT
from lab.multinode import Node
from lab.toolchain import require

pytestmark = pytest.mark.torch


def test_the_demo_gives_all_three_answers_and_leaves_nothing_behind(tmp_path):
    require("prometheus")
    env = os.environ | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    with Node("demo") as node:
        command = [*node.prefix, sys.executable, "-m", "demo.run"]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
        left = [pid for pid in os.listdir(node.procfs) if pid.isdigit()]
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert (left, list(tmp_path.iterdir())) == (["1"], [])

    _, slow, stuck, hours = re.split(r"\n=+\n", done.stdout)
    assert re.search(r"^Rank 1 on \S+ holds the others up: it waits for its DataLoader .* in decode", slow, re.M)
    assert re.search(r"^Rank 2 on .* is stuck at train.py:\d+ in upload_metrics", stuck, re.M)
    assert re.search(r"^  Job demo-\d+ is stalled: rank 2 on", stuck, re.M)
    assert "Suspect: rank 2" in stuck
    row = dict(zip(*(line.split() for line in re.findall(r"^(?:JOB|demo-\d+) .*", hours, re.M)), strict=True))
    assert {"TRAINING", "STARTING", "WAITING", "STALLED"} <= {phase for phase, cell in row.items() if "%" in cell}
