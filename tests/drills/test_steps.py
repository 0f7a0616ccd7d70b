"""The probe's optimizer hook changes nothing in a real PyTorch, and counts right. The ways are in stepping.py."""

import json
import os
import subprocess

from lab.daemon import EXPORTER
from lab.jobs import TRAINING
from lab.platforms import TORCH_PYTHON

ON = ("gloo",)
# A step that is compiled calls no hook, so the pace is then that of the collectives.
STEPS = {
    "accumulation": 40,
    "several_optimizers": 40,
    "an_optimizer_inside_another": 40,
    "compiled_model": 40,
    "compiled_optimizer": 0,
    "traced_whole": 0,
}


def test_weights_graphs_and_warnings_are_the_same_with_the_probe(platform):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    (alone, _), (probed, counted) = (
        json.loads(subprocess.check_output([*prefix, TORCH_PYTHON, TRAINING / "stepping.py", *STEPS], env=env))
        for prefix in ((), (EXPORTER, "run", "--"))
    )
    assert probed == alone
    assert alone["traced_whole"]["graphs"] == 1
    assert counted == STEPS
