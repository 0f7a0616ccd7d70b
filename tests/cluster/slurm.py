"""A real Slurm of two nodes on one host, with nccl-exporter installed."""

import json
import re
import shutil
import subprocess
import sysconfig
from contextlib import contextmanager

import pytest

from tests.cluster.images import ROOT, check_machine, run, wheels
from tests.cluster.sandbox import CGROUPS, Sandbox, remove_cgroups


@contextmanager
def start_slurm(state, installed=True):
    check_machine()
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
        pytest.skip("first: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge python3-venv")
    if not (CGROUPS / "freezer").is_dir():
        pytest.skip("under cgroup v2 Slurm needs the machine's own systemd")
    if any((CGROUPS / "freezer").glob("slurm*")):
        pytest.skip("this machine runs a Slurm of its own")
    arguments = [ROOT, wheels(), sysconfig.get_path("purelib"), "installed" if installed else "bare"]
    try:
        with Sandbox("slurm.sh", state, *arguments) as sandbox:
            yield sandbox
    finally:
        for name in ("slurm", "slurm_node1", "slurm_node2"):
            remove_cgroups(name)


def as_the_unit(node):
    unit = node.path("/etc/systemd/system/nccl-exporter.service").read_text()
    setting = dict(re.findall(r"^(\w+)=(.*)$", unit, re.MULTILINE))
    granted = ",".join(f"+{name.removeprefix('CAP_').lower()}" for name in setting["AmbientCapabilities"].split())
    user = [f"--reuid={setting['User']}", f"--regid={setting['User']}", "--clear-groups", "--no-new-privs"]
    capabilities = [f"--{kind}=-all,{granted}" for kind in ("inh-caps", "ambient-caps", "bounding-set")]
    return node.inside("setpriv", *user, *capabilities, setting["ExecStart"])


def as_user(node, user):
    identity = [f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    return node.inside("setpriv", *identity, "env", "-i", "PATH=/usr/bin:/usr/local/bin")


def inspect_json(node, job, user):
    command = [*as_user(node, user), "nccl-exporter", "inspect", job, "--format=json"]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout or "{}") | {"exit": done.returncode, "error": done.stderr}


def submit(node, *options, script, user="trainer"):
    return run(*as_user(node, user), "sbatch", "--parsable", "--chdir=/mnt/job", *options, input=script).strip()
