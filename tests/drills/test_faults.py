"""Each kind of fault, on each layout of a real gloo job. How soon they are found is a benchmark."""

import pytest

from lab import drills
from lab.daemon import Daemon
from lab.jobs import FAULT_STATES


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with Daemon("--stall.max=10s", collectors=drills.LIVE_COLLECTORS) as daemon:
        return drills.run_all(daemon, tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("kind", FAULT_STATES)
@pytest.mark.parametrize("layout", drills.LAYOUTS)
def test_the_culprit_is_named_and_the_others_wait(outcomes, layout, kind):
    drills.check(outcomes[layout, kind], kind)
