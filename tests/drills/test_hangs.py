"""Kinds of hang that need a GPU or the join across nodes, through to the page. `make bench-accuracy` has them all."""

import pytest

from lab import hangs
from lab.multinode import Timings

ON = ("stand-in",)
# Ports are polled every 10 s whatever the speed, so a page with no suspect must wait longer than that.
QUICK = Timings(speed=5, stall_after=6, settings=(("confirm_seconds", 6), ("no_suspect_seconds", 40)))


@pytest.mark.parametrize("name", ["odd-ahead", "cycle", "gpu-hang", "idle-driver", "port-down"])
def test_the_page_names_what_it_should_and_shows_the_evidence(platform, tmp_path, name):
    outcome = hangs.run(hangs.HANGS[name], tmp_path, seed=1, timings=QUICK, forks=True)
    assert (outcome.is_exact, outcome.innocents, outcome.missing_words) == (True, set(), []), outcome
    whose = {"port-down": "infrastructure", "gpu-hang": "unknown", "idle-driver": "unknown"}
    assert outcome.fault == whose.get(name, "job")
