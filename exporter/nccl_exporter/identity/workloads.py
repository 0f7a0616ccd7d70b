"""From a pod's labels, owner and annotations to its workload and settings.

A workload is named `kind/name`, as kubectl takes it, because two kinds may share a name in one namespace.
A tenant writes all of this, so none of it decides the namespace.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

STALL_AFTER_ANNOTATION = "nccl-exporter/stall-after"
PAGING_ANNOTATION = "nccl-exporter/paging"

_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io"
_KUBEFLOW = "training.kubeflow.org"
# The replicas of any other owner (a Deployment, the steps of a workflow) are independent of each other.
_GANG_OWNERS = frozenset({"Job", "StatefulSet", "PyTorchJob", "MPIJob"})

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h)")
_SWITCHES = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


class Owner(NamedTuple):
    kind: str
    name: str


class Workload(NamedTuple):
    name: str
    hosts_many_jobs: bool = False


class Settings(NamedTuple):
    stall_after: float | None
    paging: bool
    problems: tuple[str, ...]


def workload_of(labels: Mapping[str, str], controller: Owner | None) -> Workload | None:
    """Operators come before owners: they build their workloads out of several Jobs or StatefulSets."""
    name, group = labels.get(f"{_LEADER_WORKER_SET}/name"), labels.get(f"{_LEADER_WORKER_SET}/group-index")
    if name and group:
        return Workload(f"lws/{name}/{group}")
    if name := labels.get("ray.io/cluster"):
        return Workload(f"raycluster/{name}", hosts_many_jobs=True)
    if name := labels.get("jobset.sigs.k8s.io/jobset-name"):
        return Workload(f"jobset/{name}")
    if name := labels.get(f"{_KUBEFLOW}/job-name"):
        # The owner will not do: an MPIJob's launcher belongs to a Job, and its workers to the MPIJob.
        operator = labels.get(f"{_KUBEFLOW}/operator-name", "pytorchjob-controller")
        kind = "mpijob" if operator == "mpi-operator" else operator.removesuffix("-controller")
        return Workload(f"{kind}/{name}")
    if name := labels.get("volcano.sh/job-name"):
        return Workload(f"vcjob/{name}")
    if controller and controller.kind in _GANG_OWNERS:
        return Workload(f"{controller.kind.lower()}/{controller.name}")
    return None


def settings_of(annotations: Mapping[str, str]) -> Settings:
    """An annotation that cannot be read keeps its default, and is named in `problems`."""
    problems = []
    stall_after = None
    if (text := annotations.get(STALL_AFTER_ANNOTATION)) is not None:
        stall_after = _seconds(text.strip().lower())
        if stall_after is None:
            problems.append(f"{STALL_AFTER_ANNOTATION} must be a duration above zero, such as 90s or 5m")
    paging = _SWITCHES.get(annotations.get(PAGING_ANNOTATION, "true").strip().lower())
    if paging is None:
        problems.append(f'{PAGING_ANNOTATION} must be "true" or "false"')
    return Settings(stall_after, paging is not False, tuple(problems))


def _seconds(text: str) -> float | None:
    if text[-1:].isdigit() and text.replace(".", "").isdigit():
        text += "s"
    if _DURATION_PART.sub("", text):
        return None
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _DURATION_PART.findall(text)) or None
