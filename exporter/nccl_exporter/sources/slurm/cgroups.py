"""Finds Slurm's jobs in the cgroup tree, which only root can arrange."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SLICE_DEPTH = 3  # systemd nests a slice whose name has dashes
_V1_CONTROLLERS = ("freezer", "cpuset", "memory")  # of proctrack/cgroup, and of task/cgroup
_UNITS = (".slice", ".scope")
_STEP_SCOPE = re.compile(r"slurmstepd.*\.scope$")
_JOB_NAME = re.compile(r"job_([0-9]+)|(s[0-9A-Z]{13})")
_FROZEN = {"cgroup.freeze": ("1",), "freezer.state": ("FROZEN", "FREEZING")}


class LocalJob(NamedTuple):
    pids: frozenset[str]
    frozen: bool  # how Slurm suspends a job


def find_jobs(root: Path) -> dict[str, LocalJob]:
    """The jobs that have a process, by job number or SLUID."""
    jobs: dict[str, LocalJob] = {}
    for parent in _parents_of_jobs(str(root)):
        for name in _names(parent):
            match = _JOB_NAME.fullmatch(name)
            if (
                match
                and (cgroup_id := match[1] or match[2]) not in jobs
                and (job := _read_job(f"{parent}/{name}")).pids
            ):
                jobs[cgroup_id] = job
    return jobs


def _parents_of_jobs(root: str) -> Iterator[str]:
    """Each folder is listed once: globs would cost five times as much, every other second."""
    top = _names(root)
    # Version 2, in system.slice unless CgroupSlice says otherwise. Slurm inside a pod has another controller, if any.
    slices = [f"{root}/{name}" for name in top if name.endswith(".slice") and "kube" not in name]
    for _ in range(_SLICE_DEPTH):
        inside = [f"{folder}/{name}" for folder in slices for name in _names(folder) if name.endswith(_UNITS)]
        yield from (path for path in inside if _STEP_SCOPE.search(os.path.basename(path)))
        slices = [path for path in inside if path.endswith(".slice")]
    for controller in filter(top.__contains__, _V1_CONTROLLERS):
        for name in _names(f"{root}/{controller}"):
            if name.startswith("slurm"):
                folder = f"{root}/{controller}/{name}"
                yield from (f"{folder}/{user}" for user in _names(folder) if user.startswith("uid_"))


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _read_job(job_folder: str) -> LocalJob:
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
