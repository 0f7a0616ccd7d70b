"""From a pod's labels and owner to its workload.

A workload is named `kind/name`, as kubectl takes it, because two kinds may share a name in one namespace.
A tenant writes all of this, so none of it decides the namespace.
"""

from collections.abc import Mapping
from typing import NamedTuple

_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io"
_KUBEFLOW = "training.kubeflow.org"
# The replicas of any other owner (a Deployment, the steps of a workflow) are independent of each other.
_GANG_OWNERS = frozenset({"Job", "StatefulSet", "PyTorchJob", "MPIJob"})


class Owner(NamedTuple):
    kind: str
    name: str


class Workload(NamedTuple):
    name: str
    hosts_many_jobs: bool = False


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
