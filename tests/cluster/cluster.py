"""The one-node cluster, driven as an administrator would: with kubectl and helm."""

import base64
import contextlib
import json
import os
import subprocess

import yaml

from lab.daemon import Metrics
from lab.servers import fetch, wait_until
from lab.toolchain import require
from tests.cluster.images import EXPORTER, KUBERNETES, ROOT, run
from tests.cluster.sandbox import Sandbox, cgroup_hierarchies, remove_cgroups

CHART = ROOT / "deploy/helm/nccl-exporter"
RELEASE = NAMESPACE = "nccl-exporter"


def operator_crd(kind, version="v1"):
    """The Prometheus Operator's kinds, with no schema: only their storage is needed here."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@contextlib.contextmanager
def start_cluster(state, images):
    cgroup = f"nccl-exporter-test-{os.getpid()}"
    env = os.environ | {
        "PATH": f"{KUBERNETES / 'bin'}:{os.environ['PATH']}",
        "KUBECONFIG": str(state / "kubeconfig"),
        "KUBECACHEDIR": str(state / "cache"),
        "NO_PROXY": "*",
    }
    try:
        for hierarchy in cgroup_hierarchies():
            (hierarchy / cgroup).mkdir()
        with Sandbox("node.sh", state, cgroup, *images, env=env) as node:
            cluster = Cluster(node, env)
            cluster.create(operator_crd("PodMonitor"), operator_crd("PrometheusRule"))
            cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
            yield cluster
    finally:
        remove_cgroups(cgroup)


class Cluster:
    def __init__(self, node, env):
        self.node, self.env, self.kubeconfig = node, env, env["KUBECONFIG"]

    def kubectl(self, *arguments, input=None):
        return run("kubectl", *arguments, env=self.env, input=input)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def create(self, *objects):
        self.kubectl("create", "--filename=-", input=yaml.safe_dump_all(objects))

    def admit(self, pod):
        """The pod as admission leaves it, without creating it."""
        return json.loads(self.kubectl("create", "--dry-run=server", "-o=json", "-f=-", input=json.dumps(pod)))

    def namespace(self, name, labels=None):
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}})
        wait_until(lambda: self.get("serviceaccounts", "-n", name)["items"], f"the service account of {name}")
        return name

    def helm(self, *arguments):
        return run(require("helm"), *arguments, "--namespace", NAMESPACE, env=self.env)

    @contextlib.contextmanager
    def release(self, *settings, chart=CHART, image=EXPORTER):
        repository, tag = image.split(":")
        own = [f"image.repository={repository}", f"image.tag={tag}", "probe.admissionPolicy.enabled=true"]
        values = [f"--set={setting}" for setting in (*own, *settings)]
        try:
            self.helm("install", RELEASE, chart, "--create-namespace", "--wait", "--timeout=150s", *values)
            self.await_rollout()
            yield
        except BaseException:
            print(self.describe_exporter())
            raise
        finally:
            self.helm("uninstall", RELEASE, "--wait", "--cascade=foreground", "--ignore-not-found")

    def upgrade(self, *settings):
        self.helm("upgrade", RELEASE, CHART, "--reuse-values", "--wait", *(f"--set={s}" for s in settings))
        self.await_rollout()

    def await_rollout(self):
        """Helm's wait allows one unavailable pod, which on one node is all of them."""
        self.kubectl("rollout", "status", "-n", NAMESPACE, f"daemonset/{RELEASE}", "--timeout=150s")

    def token(self):
        return base64.b64decode(self.get("secret", "-n", NAMESPACE, f"{RELEASE}-token")["data"]["token"]).decode()

    def exporter_pods(self):
        return self.get("pods", "-n", NAMESPACE, "-l=app.kubernetes.io/name=nccl-exporter")["items"]

    def exporter_url(self):
        (pod,) = self.exporter_pods()
        return f"http://{pod['status']['podIP']}:10128"

    def scrape(self, url=None):
        return Metrics(fetch(f"{url or self.exporter_url()}/metrics"))

    def describe_exporter(self):
        commands = [["describe", "pods"], ["logs", f"daemonset/{RELEASE}", "--all-containers"]]
        options = {"env": self.env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return "\n".join(subprocess.run(["kubectl", "-n", NAMESPACE, *words], **options).stdout for words in commands)

    @contextlib.contextmanager
    def api_down(self):
        marker = self.node.state / "api-down"
        pid = (self.node.state / "api.pid").read_text().strip()
        marker.touch()
        try:
            run(*self.node.inside("bash", "-c", f"kill -KILL {pid}"))
            yield
        finally:
            marker.unlink()
            ready = ["kubectl", "get", "--raw=/readyz"]
            wait_until(lambda: subprocess.run(ready, env=self.env, capture_output=True).returncode == 0, "the API", 120)
