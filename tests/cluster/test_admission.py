"""The chart's admission policy on a real API server, and what the kubelet makes of its patches."""

import pytest
import yaml

from lab.servers import wait_until
from tests.cluster.cluster import CHART
from tests.cluster.images import BASE, ROOT

pytestmark = pytest.mark.cluster

OPT_IN = {"nccl-exporter/probe": "enabled"}
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
PROBE = "/nccl-exporter/probe"


def pod(namespace, *containers, name="p", labels=None, **spec):
    containers = [{"name": f"c{index}", "image": BASE, **own} for index, own in enumerate(containers or [GPU])]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {"containers": containers, "restartPolicy": "Never", "automountServiceAccountToken": False, **spec},
    }


def volumes(admitted):
    return {volume["name"]: volume for volume in admitted["spec"].get("volumes", [])}


@pytest.fixture(scope="module")
def namespaces(cluster):
    cluster.namespace("plain")
    cluster.namespace("opted", OPT_IN)
    cluster.namespace("restricted", OPT_IN | {"pod-security.kubernetes.io/enforce": "restricted"})
    cluster.namespace("no-host-paths", {"nccl-exporter/probe": "configmap"})


@pytest.fixture(scope="module", params=["standard", "minimal"])
def profile(cluster, namespaces, request):
    settings = [f"--set=profile={request.param}", "--set=probe.admissionPolicy.enabled=true", "--kube-version=1.34.0"]
    policy = cluster.helm("template", "policy", CHART, *settings, "--show-only=templates/admission-policy.yaml")
    cluster.kubectl("apply", "--filename=-", input=policy)
    expected = 2 if request.param == "minimal" else 1
    wait_until(lambda: len(volumes(cluster.admit(pod("opted")))) == expected, "the policy to take effect")
    yield request.param
    cluster.kubectl("delete", "--filename=-", input=policy)


def output_of(cluster, manifest):
    """Run a pod to its end. No exporter is installed, so this is also a node with no probe on it."""
    where = [manifest["metadata"]["name"], "-n", manifest["metadata"]["namespace"]]
    cluster.create(manifest)
    try:
        wait_until(
            lambda: cluster.get("pod", *where)["status"]["phase"] == "Succeeded",
            lambda: cluster.kubectl("describe", "pod", *where),
            interval=1,
        )
        containers = manifest["spec"]["containers"]
        return [cluster.kubectl("logs", *where, "-c", container["name"]).strip() for container in containers]
    finally:
        cluster.kubectl("delete", "pod", *where)


def test_timing_is_asked_for_unless_the_container_has_chosen(cluster, namespaces):
    settings = ["--set=probe.admissionPolicy.enabled=true,probe.admissionPolicy.timing=true", "--kube-version=1.34.0"]
    policy = cluster.helm("template", "timed", CHART, *settings, "--show-only=templates/admission-policy.yaml")
    cluster.kubectl("apply", "--filename=-", input=policy)
    manifest = pod("opted", GPU, GPU | {"env": [{"name": "NCCL_EXPORTER_TIMING", "value": "0"}]})

    def timings():
        containers = cluster.admit(manifest)["spec"]["containers"]
        return [[e["value"] for e in each.get("env", ()) if e["name"] == "NCCL_EXPORTER_TIMING"] for each in containers]

    try:
        wait_until(lambda: timings() == [["1"], ["0"]], timings)
    finally:
        cluster.kubectl("delete", "--filename=-", input=policy)
        wait_until(lambda: timings() == [[], ["0"]], "the API server to drop the policy")


def test_the_policy_adds_what_the_snippet_does(cluster, profile):
    name = "probe-snippet-minimal.yaml" if profile == "minimal" else "probe-snippet.yaml"
    snippet = yaml.safe_load((ROOT / "deploy/kubernetes" / name).read_text())["spec"]
    by_hand = pod("plain", snippet["containers"][0] | GPU | {"name": "c0"}, volumes=snippet["volumes"])
    assert cluster.admit(pod("opted"))["spec"] == cluster.admit(by_hand)["spec"]


def test_only_containers_with_a_gpu_are_changed(cluster, profile):
    containers = cluster.admit(pod("opted", {}, GPU, {"env": [{"name": "A", "value": "1"}]}, GPU))["spec"]["containers"]
    assert ["volumeMounts" in container for container in containers] == [False, True, False, True]
    assert containers[2]["env"] == [{"name": "A", "value": "1"}]


@pytest.mark.parametrize(
    "untouched",
    [
        pod("plain"),
        pod("plain", labels=OPT_IN),
        pod("opted", {}),
        pod("opted", labels={"nccl-exporter/probe": "disabled"}),
        pod("opted", os={"name": "windows"}),
        pod("opted", volumes=[{"name": "nccl-exporter-probe", "emptyDir": {}}]),
        pod(
            "opted",
            GPU | {"volumeMounts": [{"name": "v", "mountPath": PROBE}]},
            volumes=[{"name": "v", "emptyDir": {}}],
        ),
        pod("opted", GPU | {"env": [{"name": "NCCL_EXPORTER_POD_UID", "value": "some-other-pod"}]}),
    ],
    ids=["namespace", "pod-label-alone", "no-gpu", "opted-out", "windows", "volume-name", "mount-path", "variable"],
)
def test_other_pods_are_admitted_unchanged(cluster, profile, untouched):
    admitted = cluster.admit(untouched)
    assert list(volumes(admitted).values()) == untouched["spec"].get("volumes", [])
    assert admitted["spec"]["containers"][0].get("env") == untouched["spec"]["containers"][0].get("env")


def test_a_pythonpath_from_the_pod_survives(cluster, profile):
    cluster.kubectl("create", "configmap", profile, "-n", "opted", "--from-literal=PYTHONPATH=/from/map")
    show = {"command": ["printenv", "PYTHONPATH"]}
    reference = {"configMapKeyRef": {"name": profile, "key": "PYTHONPATH"}}
    containers = [
        show,
        show | {"env": [{"name": "PYTHONPATH", "value": "/own:/other"}]},
        show | {"env": [{"name": "PYTHONPATH", "valueFrom": reference}]},
        show | {"envFrom": [{"configMapRef": {"name": profile}}]},
    ]
    printed = output_of(cluster, pod("opted", *containers, labels=OPT_IN))
    assert printed == [PROBE, f"{PROBE}:/own:/other", f"{PROBE}:/from/map", f"{PROBE}:/from/map"]


@pytest.mark.parametrize("namespace", ["restricted", "no-host-paths"])
def test_a_pod_starts_where_host_paths_are_forbidden_and_no_config_map_exists(cluster, profile, namespace):
    context = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    command = ["python3", "-c", "import os; print(os.environ['PYTHONPATH'])"]
    manifest = pod(namespace, {"command": command, "securityContext": context}, labels=OPT_IN)
    assert [set(volume) for volume in volumes(cluster.admit(manifest)).values()] == [{"name", "configMap"}]
    assert output_of(cluster, manifest) == [PROBE]
