"""The project's own checks must be able to pass on other machines."""

import subprocess

import pytest
import yaml

from lab import toolchain
from lab.prometheus import DEPLOY

WORKFLOW = DEPLOY.parent / ".github/workflows/test.yml"


def test_the_workflow_is_valid_and_provides_what_the_tests_need():
    subprocess.run([toolchain.require("actionlint"), *WORKFLOW.parent.glob("*.yml")], check=True)
    job = yaml.safe_load(WORKFLOW.read_text())["jobs"]["test"]
    steps = " ".join(step.get("run", step.get("uses")) for step in job["steps"])
    assert all(needed in steps for needed in ("nodejs", "npm", "micromamba", ".ci/run"))
    assert "--privileged" in job["container"]["options"]


@pytest.mark.parametrize(("version", "is_taken"), [("0.25.0", False), ("0.33.1", True)])
def test_an_alertmanager_on_path_is_taken_only_if_it_is_recent(tmp_path, monkeypatch, version, is_taken):
    program = tmp_path / "prometheus-alertmanager"
    program.write_text(f"#!/bin/sh\necho alertmanager, version {version}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (toolchain.find_program.__wrapped__("alertmanager") == program) == is_taken
