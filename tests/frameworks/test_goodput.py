"""Trainer on two nodes saves real checkpoints, hangs, and resumes from the last."""

import sys

import pytest

from lab.goodput import PhasedJob
from lab.platforms import Gloo

pytestmark = pytest.mark.frameworks


def test_every_phase_of_a_trainer_job_is_right(tmp_path):
    options = {"program": "phased_trainer.py", "forks": False, "python": sys.executable}
    with PhasedJob(tmp_path, Gloo, seconds=30, **options) as job:
        outcome = job.run()
    print(outcome)
    assert (outcome.misses(), outcome.error_of_sum < 0.02) == ({}, True), str(outcome)
    assert outcome.said["checkpointing"] == pytest.approx(outcome.truth["checkpointing"], rel=0.3)
    assert (outcome.row["saves"], outcome.row["failures"]) == (pytest.approx(12, abs=2), 1)
