"""The chart's other options, and the plain manifest, on a real node."""

import re
import ssl
import subprocess
import urllib.request

import pytest

from lab.servers import wait_until
from tests.cluster.cluster import NAMESPACE, RELEASE
from tests.cluster.images import EXPORTER, ROOT, run

pytestmark = pytest.mark.cluster


def collector_up(cluster, collector):
    return cluster.scrape().value("nccl_exporter_collector_up", collector=collector)


def doctor(cluster):
    command = ["kubectl", "exec", "-n", NAMESPACE, f"daemonset/{RELEASE}", "--", "nccl-exporter", "doctor"]
    return subprocess.run(command, env=cluster.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def test_the_manifest_applies_and_its_pod_steps_aside_for_a_driver_upgrade(cluster):
    manifest = (ROOT / "deploy/kubernetes/nccl-exporter.yaml").read_text()
    manifest = re.sub(r"image: \S+", f"image: {EXPORTER}", manifest)
    cluster.create(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "runc"}
    )
    cluster.kubectl("apply", "--filename=-", input=manifest)
    cluster.await_rollout()
    wait_until(lambda: collector_up(cluster, "kubernetes"), cluster.describe_exporter)
    assert cluster.node.path("/var/lib/nccl-exporter/probe/sitecustomize.py").stat().st_mode & 0o777 == 0o644

    cluster.kubectl("label", "node", "node1", "nvidia.com/gpu.deploy.client=paused-for-driver-upgrade")
    wait_until(lambda: not cluster.exporter_pods(), "the pod to leave", interval=1)
    cluster.kubectl("label", "--overwrite", "node", "node1", "nvidia.com/gpu.deploy.client=true")
    wait_until(cluster.exporter_pods, "the pod to return", interval=1)
    cluster.kubectl("delete", "--ignore-not-found", "--filename=-", input=manifest)

    with cluster.release("profile=full", "networkPolicy.enabled=true", "dashboards.enabled=true"):
        assert cluster.exporter_pods()[0]["spec"]["runtimeClassName"] == "nvidia"
        wait_until(lambda: collector_up(cluster, "kernel"), "the kernel log")
        assert cluster.get("configmaps", "-n", NAMESPACE, "-l=grafana_dashboard")["items"]


def test_missing_permissions_show_in_the_metrics_and_in_doctor(cluster):
    with cluster.release("profile=minimal", "rbac.create=false", "securityContext.runAsGroup=65532"):
        for collector in ("kubernetes", "logs", "probe"):
            wait_until(lambda own=collector: collector_up(cluster, own) == 0, f"{collector} to be down")
            assert cluster.scrape().value("nccl_exporter_collector_expected", collector=collector) == 1
        report = doctor(cluster)
        print(report)
        assert "list and watch pods" in report
        assert "/var/log/pods" in report


def test_mutual_tls(cluster, tmp_path):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    run("openssl", "req", "-x509", "-newkey=rsa:2048", "-nodes", "-subj=/CN=x", "-keyout", key, "-out", certificate)
    cluster.kubectl("apply", "-f=-", input=f"apiVersion: v1\nkind: Namespace\nmetadata: {{name: {NAMESPACE}}}")
    files = [f"--from-file={source}" for source in (certificate, key, f"ca.crt={certificate}")]
    cluster.kubectl("create", "secret", "generic", "tls", "-n", NAMESPACE, *files)
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))

    def scrape():
        with opener.open(f"{cluster.exporter_url().replace('http', 'https')}/metrics", timeout=10) as response:
            return response.read().decode()

    with cluster.release("profile=minimal", "tls.secretName=tls"):
        assert "nccl_exporter_collector_up" in scrape()
        cluster.upgrade("tls.requireClientCertificate=true")
        with pytest.raises(OSError, match=r"(?i)certificate|reset|eof|closed"):
            scrape()
        context.load_cert_chain(certificate, key)
        assert "nccl_exporter_collector_up" in scrape()
