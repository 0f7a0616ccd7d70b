"""The probe goes on following a job however uneven its steps are."""

import json
import random

import pytest

from lab.simulation.pace import COMPUTE, EVALUATE, LOAD, SAVE, probes


@pytest.mark.parametrize("seed", range(20))
def test_pauses_from_the_first_minute_on_still_leave_a_profile(seed):
    chance = random.Random(seed)
    step = chance.choice((0.05, 0.2, 1, 4))

    def job(rank, number, now):
        pause = chance.uniform(1, 30) if chance.random() < step / 8 else 0
        return [(COMPUTE, step), (chance.choice((LOAD, SAVE, EVALUATE)), pause)]

    [probe] = probes(job, 400, ranks=1, seed=seed)
    assert json.loads(probe.encoded)["recent"]["step"] > 0.9 * step
