"""The chart's responder on a real Kubernetes, behind a real Prometheus and Alertmanager with the shipped timings."""

import shutil
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

from lab.prometheus import Alertmanager
from lab.responder import Client, with_responder
from lab.servers import free_port, wait_until
from nccl_exporter.responder.actions.kubernetes import Kubernetes
from nccl_exporter.responder.actions.kubernetes_api import KubernetesApi
from nccl_exporter.responder.records import Action
from tests.cluster.cluster import NAMESPACE, RELEASE
from tests.cluster.images import BASE
from tests.cluster.monitoring import operator_prometheus
from tests.support.inspected import stalled
from tests.support.responding import responding

pytestmark = pytest.mark.cluster

NODE_ADDRESS = "192.0.2.1"  # in the cluster's private network
RESPONDER = f"{RELEASE}-responder"
OPTED_IN = {"nccl-exporter/actions": "enabled"}
# With no DNS, the first pod leaves its address in a file. It keeps that address when its container is restarted.
LAUNCH = """
[ $JOB_COMPLETION_INDEX != 0 ] || echo $POD_IP > /job/master
until [ -s /job/master ]; do sleep 0.2; done
trap 'exit 143' TERM
RANK=$JOB_COMPLETION_INDEX WORLD_SIZE=2 MASTER_ADDR=$$(cat /job/master) python3 /job/train.py /job/hang-$POD_IP &
wait $!
"""


class Job:
    def __init__(self, cluster, name, folder, labels=(), backoff_limit=6, **variables):
        self.cluster, self.name, self.folder = cluster, name, folder / name
        self.folder.mkdir()
        self.folder.chmod(0o777)
        shutil.copy(Path(__file__).with_name("train.py"), self.folder)
        variables = {"PYTHONPATH": "/packages", "GLOO_SOCKET_IFNAME": "eth0", "MASTER_PORT": "29500"} | variables
        address = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        folders = {"job": str(self.folder), "packages": sysconfig.get_path("purelib")}
        container = {
            "name": "trainer",
            "image": BASE,
            "command": ["sh", "-c", LAUNCH],
            "env": [address, *({"name": key, "value": value} for key, value in variables.items())],
            "volumeMounts": [{"name": key, "mountPath": f"/{key}", "readOnly": key != "job"} for key in folders],
        }
        volumes = [{"name": key, "hostPath": {"path": path}} for key, path in folders.items()]
        pod = {"restartPolicy": "OnFailure", "containers": [container], "volumes": volumes}
        template = {"metadata": {"labels": {"nccl-exporter/probe": "enabled", **dict(labels)}}, "spec": pod}
        metadata = {"name": name, "namespace": "team"}
        bare_pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | template["metadata"], "spec": pod}
        wait_until(lambda: "nccl-exporter-probe" in str(cluster.admit(bare_pod)), "the admission policy")
        spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}
        spec["backoffLimit"] = backoff_limit
        cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})

    def pods(self):
        found = self.cluster.get("pods", "-n", "team", f"-l=job-name={self.name}")["items"]
        return sorted(found, key=lambda pod: pod["metadata"]["name"])

    def lives(self):
        """What any restart would change."""
        return [(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in self.pods()]

    def hang(self):
        (self.folder / f"hang-{self.pods()[1]['status']['podIP']}").touch()

    def running_pods(self):
        metrics = self.cluster.scrape()
        running = {(each.labels["training_job"], each.labels["rank"]) for each in metrics.select("nccl_rank_state", state="running") if each.value}  # fmt: skip
        ranks = (each.labels for each in metrics.select("nccl_rank_info"))
        pods = {each["training_pod"] for each in ranks if (each["training_job"], each["rank"]) in running}
        return {pod for pod in pods if pod.startswith(f"{self.name}-")}


def provide_volume(cluster, folder):
    """This cluster has no provisioner, so the claim gets a volume by hand."""
    folder.mkdir()
    shutil.chown(folder, 65532)
    spec = {"capacity": {"storage": "5Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": str(folder)}}
    cluster.create(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"generateName": "data-"}, "spec": spec}
    )


def release(cluster, folder, port, actions):
    provide_volume(cluster, folder)
    settings = "enabled=true", f"prometheusUrl=http://{NODE_ADDRESS}:{port}", f"actions={{{actions}}}"
    return cluster.release(*(f"responder.{setting}" for setting in settings))


def may(cluster, *words):
    account = f"--as=system:serviceaccount:{NAMESPACE}:{RESPONDER}"
    return subprocess.run(["kubectl", "auth", "can-i", *words, account], env=cluster.env).returncode == 0


def test_a_hung_job_that_opted_in_is_restarted_and_no_other_is_touched(cluster, tmp_path, request):
    request.addfinalizer(lambda: cluster.kubectl("delete", "jobs,pods", "-n", "team", "--all", "--grace-period=1"))
    cluster.namespace("team", {"nccl-exporter/probe": "enabled"})
    port = free_port()
    with release(cluster, tmp_path / "data", port, "event,delete-pod"):
        [pod] = cluster.get("pods", "-n", NAMESPACE, f"-l=app.kubernetes.io/name={RESPONDER}")["items"]
        responder = Client(f"http://{pod['status']['podIP']}:10129", cluster.token())
        assert (may(cluster, "delete", "pods", "-A"), may(cluster, "list", "pods", "-A")) == (True, False)
        assert not may(cluster, "patch", "nodes", "--subresource=status")
        route = {"receiver": "nobody", "group_by": ["..."], "routes": []}
        routes = with_responder(
            {"route": route, "receivers": [{"name": "nobody"}]}, responder.url, token=responder.token
        )
        with (
            Alertmanager(routes, f"{NODE_ADDRESS}:{free_port()}") as alertmanager,
            operator_prometheus(cluster, tmp_path, alertmanager, address=f"{NODE_ADDRESS}:{port}"),
        ):
            willing, unwilling = Job(cluster, "willing", tmp_path, OPTED_IN), Job(cluster, "unwilling", tmp_path)
            wait_until(lambda: len(willing.running_pods() | unwilling.running_pods()) == 4, "the jobs", 240, 1)
            namesake = Job(
                cluster, "namesake", tmp_path, OPTED_IN, NCCL_EXPORTER_JOB="job/willing", MASTER_PORT="29501"
            )
            wait_until(lambda: len(namesake.running_pods()) == 2, "the job that takes the name", 240, 1)
            brittle = Job(cluster, "brittle", tmp_path, OPTED_IN, backoff_limit=0)
            wait_until(lambda: len(brittle.running_pods()) == 2, "the job that cannot restart", 240, 1)
            before, first_pods = (unwilling.lives(), namesake.lives(), brittle.lives()), willing.running_pods()

            hung_at = time.time()
            willing.hang()
            unwilling.hang()
            brittle.hang()

            def story():
                return f"a restart\n{responder.incidents()}\n{cluster.kubectl('get', 'pods', '-n', 'team')}"

            wait_until(lambda: len(now := willing.running_pods()) == 2 and now != first_pods, story, 240, 1)
            seconds = time.time() - hung_at
            print(f"\nKubernetes: training again {seconds:.0f} s after the hang")
            assert seconds < 120

            def incident(name):
                [found] = responder.incidents(f"job=job/{name}")
                return found

            wait_until(lambda: "started" not in str(incident("willing")["actions"]), story, 120)
            wait_until(lambda: incident("willing")["ended"] and incident("unwilling")["actions"], story, 120)
            wait_until(lambda: "backoffLimit of at least 2" in str(incident("brittle")["actions"]), story, 120)
            assert [(each["action"], each["result"]) for each in incident("willing")["actions"]] == [
                ("event", "done"),
                ("event", "done"),
                ("delete-pod", "done"),
            ]
            assert (incident("willing")["suspect_ranks"], incident("willing")["outcome"]) == (
                [1],
                "stopped_by_responder",
            )
            assert {"has not opted in" in each["reason"] for each in incident("unwilling")["actions"]} == {True}
            assert (unwilling.lives(), namesake.lives(), brittle.lives()) == before
            events = cluster.get("events", "-n", "team", "--field-selector=reason=NcclJobStalled")["items"]
            about = sorted((each["involvedObject"]["kind"], each["involvedObject"]["name"][:9]) for each in events)
            assert about == [("Job", "brittle"), ("Job", "willing"), ("Pod", "brittle-1"), ("Pod", "willing-1")]
            assert "rank 1 on node1 is stuck" in cluster.kubectl("describe", "job", "willing", "-n", "team")


def test_with_the_charts_role_a_nodes_condition_is_set_beside_the_kubelets(cluster, tmp_path):
    """No pod has a port that can fail, so the evidence is simulated."""

    def break_gpu(job):
        job.halt(1)
        job.nodes[0].raise_xid(1, job.now)

    cluster.kubectl("delete", "pvc", "-n", NAMESPACE, "--all")
    with release(cluster, tmp_path / "data", 9, "condition"):
        assert not may(cluster, "delete", "pods", "-A")
        (tmp_path / "token").write_text(cluster.kubectl("create", "token", RESPONDER, "-n", NAMESPACE))
        (tmp_path / "namespace").write_text(NAMESPACE)
        shutil.copy(cluster.node.state / "tls.crt", tmp_path / "ca.crt")
        scheduler = Kubernetes(KubernetesApi(tmp_path, {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}), ())
        job = stalled(break_gpu, layout=(1, 1, 2), start=1000, node_names=["node1"])
        with responding(job, tmp_path / "own", {Action.CONDITION: scheduler}) as scene:
            scene.page()
            scene.follow(30)
            assert "is not a pod of" in scene.actions[0].reason
            scene.urls = [cluster.exporter_url()]
            scene.follow(70)
            assert scene.actions[-1].result == "done", scene.actions
    conditions = {each["type"]: each for each in cluster.get("node", "node1")["status"]["conditions"]}
    assert (conditions["Ready"]["status"], conditions["NcclHardwareFault"]["status"]) == ("True", "True")
    assert conditions["NcclHardwareFault"]["message"] == "GPU 1 reported Xid 119 (incident 1)"
