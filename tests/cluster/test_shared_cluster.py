"""Several tenants on one node: of all that looks like trouble, one hang pages."""

import shutil
import sysconfig
import time
from pathlib import Path

import pytest

from lab import log_lines
from lab.prometheus import Alertmanager, Webhook, example_config
from lab.servers import wait_until
from tests.cluster.images import BASE
from tests.cluster.monitoring import operator_prometheus, restart_exporter

pytestmark = pytest.mark.cluster

TEAM, PROBED = "team", {"nccl-exporter/probe": "enabled"}
STANDALONE = "exec python3 -m torch.distributed.run --standalone --nproc-per-node=2 /job/train.py /job/hang-"


def pod_spec(folder, script, **env):
    env |= {"PYTHONPATH": "/packages", "GLOO_SOCKET_IFNAME": "eth0"}
    mounts = {"job": str(folder), "packages": sysconfig.get_path("purelib")}
    container = {
        "name": "main",
        "image": BASE,
        "command": ["sh", "-c", script],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in mounts],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()]
    return {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container], "volumes": volumes}


def pod(name, spec):
    metadata = {"name": name, "namespace": TEAM, "labels": PROBED}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def start_tenants(cluster, folder):
    shutil.copy(Path(__file__).with_name("train.py"), folder)
    (folder / "other.log").write_text(log_lines.timeout(3))
    cluster.namespace(TEAM, PROBED)
    relay = pod("relay", pod_spec(folder, "until [ -e /job/relay ]; do sleep 1; done; cat /job/other.log; sleep 999"))
    wait_until(lambda: "nccl-exporter-probe" in str(cluster.admit(relay)), "the admission policy")
    muted = pod_spec(folder, STANDALONE + "muted", NCCL_EXPORTER_PAGING="false", TIMEOUT_SECONDS="30")
    template = {"metadata": {"labels": PROBED}, "spec": pod_spec(folder, STANDALONE + "$JOB_COMPLETION_INDEX")}
    sweep = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0, "template": template}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "sweep", "namespace": TEAM}, "spec": sweep}
    cluster.create(relay, pod("muted", muted), job)


def test_a_sweep_a_quotation_and_a_restart_give_one_page_for_the_pod_that_hangs(cluster, tmp_path):
    def count(metric):
        return sum(sample.value for sample in cluster.scrape().select(metric, training_namespace=TEAM))

    def running():
        return sum(sample.value for sample in cluster.scrape().select("nccl_rank_state", state="running"))

    with (
        cluster.release(),
        Webhook() as pager,
        Alertmanager(example_config(pager)) as alertmanager,
        operator_prometheus(cluster, tmp_path, alertmanager) as prometheus,
    ):
        start_tenants(cluster, tmp_path)
        wait_until(lambda: running() == 6, lambda: cluster.kubectl("get", "pods", "-A"), 300, 1)
        for marker in ("relay", "hang-muted"):
            (tmp_path / marker).touch()
        timed_out = "count(count by (training_job) (nccl_last_timeout_timestamp_seconds)) == 2"
        wait_until(lambda: prometheus.query(timed_out), lambda: cluster.scrape().text, 180, 1)
        wait_until(lambda: "Error" in cluster.kubectl("get", "pod", "muted", "-n", TEAM), "the muted job to end", 120)
        time.sleep(30)
        restart_exporter(cluster, "after-the-timeout")
        wait_until(lambda: count("nccl_watchdog_timeouts_total") == 2, "both timeouts to be read again")

        (tmp_path / "hang-1").touch()
        wait_until(lambda: pager.at("/pagerduty"), lambda: cluster.scrape().text, 120)
        time.sleep(90)  # long enough for any other page, and for a warning
        assert prometheus.rule_errors() == {}
        names = cluster.kubectl("get", "pods", "-n", TEAM, "-o=name").replace("pod/", "").split()
    [page] = [each.body for each in pager.at("/webhook") if "training_job" in each.body["commonLabels"]]
    [hung] = [name for name in names if name.startswith("sweep-1-")]
    expected = {"alertname": "NcclJobStalled", "namespace": TEAM, "training_job": f"job/sweep/{hung}"}
    assert expected.items() <= page["commonLabels"].items()
    assert page["commonAnnotations"]["suspect_ranks"] == "1"
    assert len(pager.at("/pagerduty")) == 1
