"""Each way in which a host can halt, on each layout of a real job. How soon they are found is a benchmark."""

import pytest

from lab import drills
from lab.jobs import FAULT_STATES


@pytest.fixture(scope="module")
def outcomes(platform, tmp_path_factory):
    return drills.run_all(platform, tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("kind", FAULT_STATES)
@pytest.mark.parametrize("layout", drills.LAYOUTS)
def test_the_culprit_is_named_and_the_others_wait(outcomes, layout, kind):
    drills.check(outcomes[layout, kind], kind)
