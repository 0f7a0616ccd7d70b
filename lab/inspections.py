"""`inspect` on a real two-node job: by a list of nodes, through Prometheus, and from its bundle once the job is gone."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lab.daemon import EXPORTER
from lab.multinode import TWO_NODES, Drill
from lab.platforms import StandIn, on_nccl2
from lab.scenarios import TIMED

CULPRIT, ITS_NODE = 2, "node-b"
SECRET = "hunter2-do-not-share"
# Each fault of lab/training/train.py, and what the evidence must say of the culprit's line.
FAULTS = {"sleep": r"stuck at train.py:\d+ in sleep", "odd_size": r"train.py:\d+ in odd_size", "hang": r"waits at train.py:\d+"}  # fmt: skip


class Inspected(NamedTuple):
    reports: dict[str, dict]  # by the way that each was got
    bundle: str


def _report(*words):
    done = subprocess.run([EXPORTER, *map(str, words), "--format=json"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"exit": done.returncode}


def drill_for(folder, timings, seed=0):
    options = {"platform": StandIn, "layout": "ddp", "nodes": TWO_NODES, "env": TIMED | {"API_TOKEN": SECRET}}
    return Drill(folder, timings, seed, script=["--compute=0.1"], forks=True, **options)


def inspect(drill, fault, first_look, patience=0):
    """Looks `first_look` seconds after the fault, and for `patience` more until it is right."""
    nodes, bundle = ",".join(f"127.0.0.1:{node.port}" for node in drill.nodes.values()), drill.folder / "bundle.json"
    ways = {"--nodes": (nodes, "--save", bundle), "--prometheus": (drill.prometheus.url,)}
    due = drill.job.inject(fault, CULPRIT) + first_look
    time.sleep(max(due - time.time(), 0))
    with ThreadPoolExecutor() as pool:
        while True:
            reports = dict(
                zip(ways, pool.map(lambda way: _report("inspect", "drill", way, *ways[way]), ways), strict=True)
            )
            if time.time() > due + patience or all(is_right(report, fault) for report in reports.values()):
                return Inspected(reports, bundle.read_text())


def from_the_bundle(folder):
    """Alone, and beside the nodes' logs."""
    bundle, logs = folder / "bundle.json", sorted(folder.glob("node-*.log"))
    return {"analyze": _report("analyze", bundle), "analyze, with logs": _report("analyze", bundle, *logs)}


def can_be_named(fault):
    return fault != "hang" or not on_nccl2()


def is_right(report, fault):
    if not can_be_named(fault):
        text = json.dumps(report)
        says_why = "does not tell a hung GPU" in text and "--timing" not in text
        return (report["exit"], report["suspect_ranks"], report["suspect_nodes"], says_why) == (1, [], [], True)
    named = report["exit"], report["suspect_ranks"], report["suspect_nodes"]
    has_line = any(re.search(FAULTS[fault], each["text"]) for each in report["evidence"])
    return named == (1, [CULPRIT], [ITS_NODE]) and has_line
