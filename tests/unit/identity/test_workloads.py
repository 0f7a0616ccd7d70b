import pytest

from nccl_exporter.identity.workloads import Owner, workload_of


def kubeflow(operator, role):
    return {
        "training.kubeflow.org/job-name": "llama",
        "training.kubeflow.org/operator-name": operator,
        "training.kubeflow.org/replica-type": role,
    }


def leader_worker(group):
    return {"leaderworkerset.sigs.k8s.io/name": "llama", "leaderworkerset.sigs.k8s.io/group-index": group}


JOBSET = {"jobset.sigs.k8s.io/jobset-name": "llama"}
# Each workload with every shape of pod that it creates.
PODS = {
    "pytorchjob/llama": [
        (kubeflow("pytorchjob-controller", "master"), Owner("PyTorchJob", "llama")),
        (kubeflow("pytorchjob-controller", "worker"), Owner("PyTorchJob", "llama")),
        ({"pytorch-job-name": "llama"}, Owner("PyTorchJob", "llama")),
    ],
    "mpijob/llama": [
        (kubeflow("mpi-operator", "launcher"), Owner("Job", "llama-launcher")),
        (kubeflow("mpi-operator", "worker"), Owner("MPIJob", "llama")),
        (kubeflow("mpijob-controller", "worker"), Owner("MPIJob", "llama")),
    ],
    "jobset/llama": [(JOBSET, Owner("Job", "llama-node-0")), (JOBSET, Owner("Job", "llama-node-1"))],
    "vcjob/llama": [({"volcano.sh/job-name": "llama"}, Owner("Job", "llama"))],
    "lws/llama/0": [(leader_worker("0"), Owner("StatefulSet", name)) for name in ("llama", "llama-0")],
    "lws/llama/1": [(leader_worker("1"), Owner("StatefulSet", name)) for name in ("llama", "llama-1")],
    "raycluster/llama": [({"ray.io/cluster": "llama"}, Owner("RayCluster", "llama"))],
    "job/llama": [({"batch.kubernetes.io/job-name": "llama"}, Owner("Job", "llama"))],
    "statefulset/llama": [({}, Owner("StatefulSet", "llama"))],
}


@pytest.mark.parametrize("name", PODS)
def test_every_pod_of_a_workload_gives_its_name(name):
    assert {workload_of(*pod) for pod in PODS[name]} == {(name, name.startswith("raycluster/"))}


@pytest.mark.parametrize("owner", [None, Owner("ReplicaSet", "serve-5d4f"), Owner("Workflow", "w"), Owner("Node", "n")])
def test_independent_pods_have_no_workload(owner):
    assert workload_of({"app": "llama", "ray.io/cluster": ""}, owner) is None
