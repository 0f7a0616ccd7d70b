"""From `helm install` to the page: real pods, a real torchrun job, and a real Prometheus with the chart's rules."""

import json
import re
import shlex
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

from lab.daemon import EXPORTER
from lab.servers import wait_until
from tests.cluster import images
from tests.cluster.images import BASE
from tests.cluster.monitoring import operator_prometheus, restart_exporter

pytestmark = pytest.mark.cluster

JOB = "job/train"
GRACE_SECONDS = 90
# With no DNS, the first pod leaves its address in a file. On SIGTERM a rank hangs, and the job lingers
# through its grace period: the hardest shutdown to tell from a stall.
LAUNCH = """
trap 'touch /job/hang; wait' TERM
[ $JOB_COMPLETION_INDEX != 0 ] || echo $POD_IP > /job/master
until [ -s /job/master ]; do sleep 0.2; done
python3 -m torch.distributed.run --nnodes=2 --nproc-per-node=$0 --node-rank=$JOB_COMPLETION_INDEX \
    --master-addr=$(cat /job/master) --master-port=29500 /job/train.py /job/hang &
wait
"""


class TrainingJob:
    """An indexed Job of two non-root pods, whose spec says nothing of the probe but the opt-in label."""

    def __init__(self, cluster, namespace, folder, ranks_per_pod):
        self.cluster, self.namespace, self.folder, self.ranks = cluster, namespace, folder, 2 * ranks_per_pod
        self.labels = {"training_namespace": namespace, "training_job": JOB}
        folder.mkdir()
        folder.chmod(0o777)
        shutil.copy(Path(__file__).with_name("train.py"), folder)
        container = {
            "name": "trainer",
            "image": BASE,
            "command": ["sh", "-c", LAUNCH.replace("$(", "$$("), str(ranks_per_pod)],
            "env": [
                {"name": "PYTHONPATH", "value": "/packages"},
                {"name": "USER", "value": "trainer"},
                {"name": "GLOO_SOCKET_IFNAME", "value": "eth0"},
                {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            ],
            "securityContext": {"runAsUser": 1000, "runAsGroup": 1000, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [
                {"name": "job", "mountPath": "/job"},
                {"name": "packages", "mountPath": "/packages", "readOnly": True},
            ],
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "containers": [container],
            "volumes": [
                {"name": "job", "hostPath": {"path": str(folder)}},
                {"name": "packages", "hostPath": {"path": sysconfig.get_path("purelib")}},
            ],
        }
        template = {"metadata": {"labels": {"nccl-exporter/probe": "enabled"}}, "spec": pod}
        spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
        metadata = {"name": "train", "namespace": cluster.namespace(namespace, {"nccl-exporter/probe": "enabled"})}
        bare_pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | template["metadata"], "spec": pod}
        wait_until(lambda: "nccl-exporter-probe" in str(cluster.admit(bare_pod)), "the admission policy")
        cluster.create(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"template": template}}
        )

    def pod_names(self):
        return sorted(pod["metadata"]["name"] for pod in self.cluster.get("pods", "-n", self.namespace)["items"])

    def wait_for_states(self, expected, url=None):
        def states():
            found = self.cluster.scrape(url).select("nccl_rank_state", **self.labels)
            return {int(sample.labels["rank"]): sample.labels["state"] for sample in found if sample.value}

        def story():
            logs = [self.cluster.kubectl("logs", "-n", self.namespace, name, "--tail=20") for name in self.pod_names()]
            return re.sub(r"\.{9,}", "", f"{expected} in {self.namespace}, not {states()}\n" + "\n".join(logs))

        wait_until(lambda: states() == dict(enumerate(expected)), story, timeout=240, interval=1)

    def step(self):
        return self.cluster.scrape().value("nccl_training_step", **self.labels) or 0

    def rotated_logs(self):
        return set(self.cluster.node.path("/var/log/pods").glob(f"{self.namespace}_*/trainer/0.log.*[0-9]"))


def inspect_from_a_pod(cluster, job, folder):
    """As docs/inspect.md has it, but by address: this cluster's Prometheus listens on loopback. Gives the suspects."""
    pod = ["run", "inspect", "-n", job.namespace, "--rm", "-i", "--quiet", "--restart=Never"]
    words = ["inspect", "--nodes", cluster.exporter_url(), f"{job.namespace}/{JOB}", "--save", "-"]
    bundle = folder / "hang.json"
    with bundle.open("w") as file:
        subprocess.run(["kubectl", *pod, f"--image={images.EXPORTER}", "--", *words], env=cluster.env, stdout=file)
    done = subprocess.run([EXPORTER, "inspect", "--bundle", bundle, "--format=json"], capture_output=True, text=True)
    assert done.stdout, done.stderr + bundle.read_text()
    return json.loads(done.stdout)["suspect_ranks"]


@pytest.mark.parametrize("profile", ["standard", "minimal"])
def test_a_hang_pages_once_with_its_rank_and_a_deletion_pages_nobody(cluster, profile, tmp_path, request):
    request.addfinalizer(lambda: cluster.kubectl("delete", "jobs,pods", "-A", "-l=job-name=train", "--grace-period=1"))
    with cluster.release(f"profile={profile}"), operator_prometheus(cluster, tmp_path) as prometheus:
        # One name in two namespaces: neither may show up as the other.
        hung = TrainingJob(cluster, f"{profile}-hung", tmp_path / "hung", ranks_per_pod=2)
        deleted = TrainingJob(cluster, f"{profile}-deleted", tmp_path / "deleted", ranks_per_pod=1)
        for job in (hung, deleted):
            job.wait_for_states(["running"] * job.ranks)

        earlier_rotations = hung.rotated_logs()
        rotated = wait_until(lambda: hung.rotated_logs() - earlier_rotations, "the kubelet to rotate the log")
        last_rotated_step = int(re.findall(r"step (\d+) \|", max(rotated).read_text())[-1])
        wait_until(lambda: hung.step() > last_rotated_step + 10, "a step that only the new log file holds")

        cluster.kubectl("delete", "job", "train", "-n", deleted.namespace, "--wait=false")
        deleted.wait_for_states(["terminating"] * 2)

        (hung.folder / "hang").touch()
        hung_at = time.time()
        hung.wait_for_states(["waiting", "waiting", "waiting", "stuck"])
        restart_exporter(cluster, "before-the-page")
        (page,) = wait_until(lambda: prometheus.alerts("NcclJobStalled"), lambda: cluster.scrape().text, timeout=120)
        paged_at = time.time()
        print(f"\n{profile}: paged {paged_at - hung_at:.0f} s after the hang, with an upgrade in between")
        print(page["annotations"]["description"])
        assert hung.labels.items() <= page["labels"].items()
        assert page["annotations"]["suspect_ranks"] == "3"
        assert hung.pod_names()[1] in page["annotations"]["description"]
        (detail,) = wait_until(lambda: prometheus.alerts("NcclRankStalled"), "the alert on the rank")
        assert (hung.labels | {"rank": "3", "node": "node1"}).items() <= detail["labels"].items()

        command = shlex.split(page["annotations"]["description"].rpartition("See every rank: nccl-exporter")[2])
        inspected = subprocess.run([EXPORTER, *command], capture_output=True, text=True)
        assert inspected.stdout.startswith(f"STALLED {hung.namespace}/{JOB}: rank 3 on node1 is stuck"), inspected
        assert inspect_from_a_pod(cluster, hung, tmp_path) == [3]

        restart_exporter(cluster, "after-the-page")
        wait_until(lambda: not deleted.pod_names(), "the deleted pods to go", timeout=2 * GRACE_SECONDS, interval=1)
        time.sleep(45)  # long enough for the pods' end to page, or for the open page to close
        history = prometheus.query_range(
            'ALERTS{severity="critical",alertstate="firing"}', hung_at - 300, time.time(), 1
        )
        ((labels, samples),) = history
        assert labels["training_namespace"] == hung.namespace
        assert len(samples) >= time.time() - paged_at - 2, "the page closed for a while"
        assert len(samples) == round(samples[-1][0] - samples[0][0]) + 1, "the page closed and opened again"
        assert prometheus.rule_errors() == {}

        url = cluster.exporter_url()
        with cluster.api_down():
            wait_until(
                lambda: cluster.scrape(url).value("nccl_exporter_collector_up", collector="kubernetes") == 0,
                "the loss of the API",
            )
            assert cluster.scrape(url).value("nccl_rank_state", rank="3", state="stuck", **hung.labels) == 1
        wait_until(
            lambda: cluster.scrape(url).value("nccl_exporter_collector_up", collector="kubernetes"),
            "the watch to resume",
            90,
        )
