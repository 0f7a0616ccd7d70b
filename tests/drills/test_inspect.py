"""`make bench-inspect` does this with the shipped timings, and looks only once, 15 s after the fault."""

import os
import subprocess
from pathlib import Path

import pytest

from lab import inspections
from lab.daemon import EXPORTER
from lab.multinode import SHORTENED
from lab.servers import wait_until

ON = ("stand-in",)


def paste_the_pages_command(drill):
    [page, *_] = wait_until(lambda: drill.notifications(0, "critical"), "the page", 120)
    command = page.body["commonAnnotations"]["description"].rpartition("See every rank: ")[2]
    env = os.environ | {"PATH": f"{Path(EXPORTER).parent}:{os.environ['PATH']}"}
    return subprocess.run(command, shell=True, env=env, capture_output=True, text=True).stdout


@pytest.mark.parametrize("fault", inspections.FAULTS)
def test_the_culprit_and_its_line_are_named_live_and_from_the_bundle(platform, tmp_path, fault):
    with inspections.drill_for(tmp_path, SHORTENED) as drill:
        reports, bundle = inspections.inspect(drill, fault, first_look=6, patience=90)
        who = "rank 2 on node-b" if inspections.can_be_named(fault) else "ranks wait, and none can be named"
        assert paste_the_pages_command(drill).startswith(f"STALLED drill: {who}")
    reports |= inspections.from_the_bundle(tmp_path)
    assert {way: report for way, report in reports.items() if not inspections.is_right(report, fault)} == {}
    assert len({report["cause"] for report in reports.values()}) == 1
    assert sorted(rank for stack in reports["--nodes"]["stacks"] for rank in stack["ranks"]) == [0, 1, 2, 3]
    assert [secret for secret in (inspections.SECRET, "API_TOKEN", "--compute") if secret in bundle] == []
