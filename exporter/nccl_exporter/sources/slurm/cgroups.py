"""Finds Slurm's jobs in the cgroup tree, which only root can arrange."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_JOB_FOLDERS = (
    "*.slice/*slurmstepd*.scope/*",  # v2, in system.slice unless CgroupSlice says otherwise
    "*.slice/*.slice/*slurmstepd*.scope/*",  # systemd nests a slice whose name has dashes
    "*.slice/*.slice/*.slice/*slurmstepd*.scope/*",
    "freezer/slurm*/uid_*/job_*",  # v1, proctrack/cgroup
    "cpuset/slurm*/uid_*/job_*",  # v1, task/cgroup
    "memory/slurm*/uid_*/job_*",
)
_JOB_NAME = re.compile(r"job_([0-9]+)|(s[0-9A-Z]{13})")
_FROZEN = {"cgroup.freeze": ("1",), "freezer.state": ("FROZEN", "FREEZING")}


class LocalJob(NamedTuple):
    pids: frozenset[str]
    frozen: bool  # how Slurm suspends a job


def find_jobs(root: Path) -> dict[str, LocalJob]:
    """The jobs that have a process, by job number or SLUID."""
    jobs: dict[str, LocalJob] = {}
    for pattern in _JOB_FOLDERS:
        for folder in root.glob(pattern):
            match = _JOB_NAME.fullmatch(folder.name)
            # Slurm inside a pod has another controller than this node's, if any.
            if "kube" in folder.relative_to(root).parts[0]:
                continue
            if match and (cgroup_id := match[1] or match[2]) not in jobs and (job := _read_job(folder)).pids:
                jobs[cgroup_id] = job
    return jobs


def _read_job(job_folder: Path) -> LocalJob:
    pids: set[str] = set()
    frozen = False
    for folder, _, files in os.walk(job_folder):
        pids.update(_read(folder, "cgroup.procs").split())
        frozen = frozen or any(name in files and _read(folder, name) in values for name, values in _FROZEN.items())
    return LocalJob(frozenset(pids), frozen)


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name)) as file:
            return file.read().strip()
    except OSError:  # the step has just ended
        return ""
