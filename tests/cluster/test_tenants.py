"""With the chart's defaults: an upgrade during a hang, what a second tenant can read, and the host's RDMA ports."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from lab.daemon import EXPORTER
from lab.prometheus import Alertmanager
from lab.responder import Client, with_responder
from lab.servers import free_port, wait_until
from lab.toolchain import require
from tests.cluster import images
from tests.cluster.cluster import CHART, NAMESPACE, RELEASE
from tests.cluster.images import RELEASED, released_checkout, run
from tests.cluster.monitoring import operator_prometheus, write_rules
from tests.cluster.tenant import IN_A_STACK, READ_ALL
from tests.cluster.test_kubernetes_responder import NODE_ADDRESS, RESPONDER, Job, provide_volume

pytestmark = pytest.mark.cluster


def as_second_tenant(cluster, *command):
    name = f"reader-{time.time_ns()}"
    options = f"--image={images.EXPORTER}", "--restart=Never", "--command"
    cluster.kubectl("run", name, "-n", "rival", *options, "--", *command)
    wait_until(
        lambda: cluster.get("pod", name, "-n", "rival")["status"]["phase"] in ("Succeeded", "Failed"), name, 120, 1
    )
    return cluster.kubectl("logs", name, "-n", "rival")


def test_an_upgrade_keeps_the_page_open_and_then_only_the_administrator_and_the_responder_get_stacks(
    cluster, tmp_path, request
):
    request.addfinalizer(lambda: cluster.kubectl("delete", "jobs,pods", "-n", "team", "--all", "--grace-period=1"))
    cluster.namespace("team", {"nccl-exporter/probe": "enabled"}), cluster.namespace("rival")
    provide_volume(cluster, tmp_path / "data")
    old_chart = released_checkout(tmp_path / "released") / "deploy/helm/nccl-exporter"
    url = f"http://{NODE_ADDRESS}:{(port := free_port())}"
    with (
        cluster.release(chart=old_chart, image=RELEASED),
        operator_prometheus(cluster, tmp_path, address=f"{NODE_ADDRESS}:{port}") as prometheus,
    ):
        # With an owner, the new rules give its page another label.
        job = Job(cluster, "secret", tmp_path, {"kueue.x-k8s.io/queue-name": "night"})
        wait_until(lambda: len(job.running_pods()) == 2, "the job", 240, 1)
        job.hang()
        wait_until(lambda: prometheus.alerts("NcclJobStalled"), lambda: cluster.scrape().text, 120)
        paged_at = time.time()
        assert IN_A_STACK in as_second_tenant(cluster, "python3", "-c", READ_ALL, f"{cluster.exporter_url()}/evidence")

        settings = "image.tag=test", "responder.enabled=true", f"responder.prometheusUrl={url}"
        cluster.helm("upgrade", RELEASE, CHART, "--reset-then-reuse-values", *(f"--set={each}" for each in settings))
        write_rules(cluster, tmp_path)
        prometheus.process.send_signal(signal.SIGHUP)
        cluster.await_rollout()
        token = cluster.token()
        cluster.upgrade("podAnnotations.revision=second")
        assert cluster.token() == token
        time.sleep(90)  # long enough for the page to close
        firing = 'count(ALERTS{alertname="NcclJobStalled",alertstate="firing"})'
        [(_, samples)] = prometheus.query_range(firing, paged_at, now := time.time() - 1, 1)
        assert len(samples) >= int(now - paged_at), "the page closed for a while"
        [page] = prometheus.alerts("NcclJobStalled")
        assert (page["annotations"]["suspect_ranks"], prometheus.rule_errors()) == ("1", {})

        [pod] = cluster.get("pods", "-n", NAMESPACE, f"-l=app.kubernetes.io/name={RESPONDER}")["items"]
        responder = Client(f"http://{pod['status']['podIP']}:10129", token)
        route = {"receiver": "nobody", "group_by": ["..."], "routes": []}
        routes = with_responder({"route": route, "receivers": [{"name": "nobody"}]}, responder.url, token=token)
        with Alertmanager(routes) as alertmanager:
            labels = (f"{name}={json.dumps(value)}" for name, value in page["labels"].items())
            run(require("amtool"), "alert", "add", f"--alertmanager.url={alertmanager.url}", *labels)
            wait_until(responder.incidents, "the incident", 90, 1)
        assert IN_A_STACK in responder.get("/incidents/1")

        inspect = "inspect", "team/job/secret", f"--prometheus={url}", "--format=json"
        in_its_pod = "kubectl", "exec", "-n", NAMESPACE, f"daemonset/{RELEASE}", "--", "nccl-exporter"
        for command in ((EXPORTER,), in_its_pod):
            done = subprocess.run([*command, *inspect], env=cluster.env, capture_output=True, text=True)
            assert IN_A_STACK in done.stdout, done

        report = json.loads(as_second_tenant(cluster, "nccl-exporter", *inspect))
        assert (report["suspect_ranks"], report["ranks"][1]["line"]) == ([1], "train.py:17 in load_batch")
        assert (report["stacks"], bool(report["stacks_withheld"])) == ([], True)
        of_daemon = [cluster.exporter_url() + path for path in ("/", "/status", "/evidence", "/metrics")]
        paths = "/", "/incidents/1", "/incidents/1/bundle.json.gz", "/api/incidents", "/api/incidents/1", "/webhook"
        of_responder = [responder.url + path for path in paths]
        answers = as_second_tenant(cluster, "python3", "-c", READ_ALL, *of_daemon, *of_responder)
        assert [status for status, _ in json.loads(answers).values()] == [200] * 4 + [401] * 6
        assert (IN_A_STACK in answers, token in answers + cluster.describe_exporter()) == (False, False)
        assert cluster.get("networkpolicy", RESPONDER, "-n", NAMESPACE)


@contextmanager
def with_a_port(cluster):
    """Only in the node's own sysfs, in its private mounts. A pod is given a sysfs of its own, which lacks it."""
    script = """
        mkdir -p /run/class && mount --bind /sys/class /run/class && mount --make-private /run/class
        mount -t tmpfs none /sys/class
        for each in net dmi; do [ ! -d /run/class/$each ] || cp -a /run/class/$each /sys/class; done
        mkdir -p /sys/class/infiniband/mlx5_0/ports/1
    """
    run(*cluster.node.inside("sh", "-ec", script))
    try:
        yield cluster.node.path("/sys/class/infiniband/mlx5_0/ports/1")
    finally:
        run(*cluster.node.inside("umount", "--lazy", "/sys/class"))


def test_ports_are_read_from_the_hosts_sysfs_and_one_without_counters_is_a_blind_spot(cluster):
    def seen():
        metrics = cluster.scrape()
        health = (
            metrics.value(f"nccl_exporter_collector_{each}", collector="infiniband") for each in ("up", "expected")
        )
        return metrics.value("nccl_port_up"), metrics.value("nccl_port_transmitted_bytes_total"), *health

    with with_a_port(cluster) as port:
        (port / "state").write_text("4: ACTIVE\n")
        with cluster.release():
            wait_until(lambda: seen() == (1, None, 0, 1), lambda: f"the blind spot, not {seen()}")
            (port / "counters").mkdir()
            (port / "counters/port_xmit_data").write_text("10\n")
            wait_until(lambda: seen() == (1, 40, 1, 1), lambda: f"the counter, not {seen()}")
