"""docs/getting-started.md on a real Kubernetes. `-s` shows each step with its time."""

import json
import shlex
import sysconfig

import pytest
import yaml

from lab.prometheus import Alertmanager, Webhook
from lab.toolchain import TOOLS
from tests.cluster import guide
from tests.cluster.cluster import NAMESPACE, RELEASE, operator_crd
from tests.cluster.images import BASE, WHEELS, buildah_in, offline_build
from tests.cluster.monitoring import NO_ROUTES, load_operator_routes, operator_prometheus, reload, write_rules

pytestmark = pytest.mark.cluster

# Its torch and its package index are folders of this machine.
TRAINING_IMAGE = f"""
FROM {BASE}
RUN python3 -m venv /opt/train && echo /packages >/opt/train/lib/python3.11/site-packages/torch.pth \\
    && printf '#!/bin/sh\\nexec python3 -m torch.distributed.run "$@"\\n' >/opt/train/bin/torchrun \\
    && chmod +x /opt/train/bin/torchrun
ENV PATH=/opt/train/bin:/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels PIP_IGNORE_INSTALLED=1
"""


@pytest.fixture(scope="module")
def build_arguments():
    """Asked for before the cluster, from whose network pip reaches nothing."""
    return offline_build()


def docker(cluster, build_arguments, scratch):
    """There is no engine and no registry: buildah builds, and the node's containerd takes the image."""
    archive = scratch / "pushed.tar"
    load = shlex.join(cluster.node.inside("ctr", "-n", "k8s.io", "images", "import", archive))
    return f"""
{guide.function("own_buildah", *buildah_in(scratch))}
{guide.function("docker_build", "own_buildah", *build_arguments, "--quiet")}
docker_push() {{ rm -f {archive}; own_buildah push --quiet "$1" "docker-archive:{archive}:$1"; {load}; }}
docker() {{ "docker_$1" "${{@:2}}"; }}
"""


def lend_folders(manifest):
    pod = yaml.safe_load(manifest.read_text())
    for name, folder in {"packages": sysconfig.get_path("purelib"), "wheels": WHEELS}.items():
        pod["spec"]["volumes"].append({"name": name, "hostPath": {"path": str(folder)}})
        pod["spec"]["containers"][0]["volumeMounts"].append({"name": name, "mountPath": f"/{name}", "readOnly": True})
    manifest.write_text(yaml.safe_dump(pod))


def test_from_nothing_to_a_first_page(images, build_arguments, cluster, tmp_path):
    own_values, install, selftest, hang, go_live, end = guide.blocks("getting-started.md", "Kubernetes")
    checkout = guide.copy_checkout(tmp_path / "checkout")
    lend_folders(checkout / "deploy/kubernetes/trial-pod.yaml")
    (tmp_path / "training").mkdir()
    (tmp_path / "training/Dockerfile").write_text(TRAINING_IMAGE)
    cluster.create(operator_crd("AlertmanagerConfig", "v1alpha1"))
    gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "2"}}})
    cluster.kubectl("patch", "node", "node1", "--subresource=status", "--patch", gpus)
    env = cluster.env | {"PATH": f"{cluster.env['PATH']}:{TOOLS / 'bin'}"}

    with (
        Webhook() as pager,
        Alertmanager(NO_ROUTES) as alertmanager,
        guide.shell(tmp_path, cwd=checkout, env=env) as sh,
    ):
        sh.run(f"{own_values}PAGER_URL={pager.url}\n{docker(cluster, build_arguments, images[0].parent)}")
        sh.run(f"docker build -t $TRAINING_IMAGE {tmp_path}/training; docker push $TRAINING_IMAGE")
        printed = sh.run(install)
        assert ("SHADOW MODE" in printed, "answers at" in printed) == (True, True)
        for kind in ("podmonitor", "prometheusrule"):
            labels = cluster.get(kind, "-n", NAMESPACE, RELEASE)["metadata"]["labels"]
            assert labels["release"] == "kube-prometheus-stack"
        with operator_prometheus(cluster, tmp_path, alertmanager) as prometheus:
            assert "sleeping_rank" in sh.run(selftest)
            assert prometheus.query('max_over_time(ALERTS{severity="shadow"}[1h])') == [], "the selftest would page"
            sh.run(hang)
            guide.await_the_shadow_page(prometheus.url)
            assert "SHADOW MODE" not in sh.run(go_live)
            load_operator_routes(cluster, "default", alertmanager)
            write_rules(cluster, tmp_path)
            reload(prometheus)
            guide.await_the_true_page(pager)
            sh.run(end)
