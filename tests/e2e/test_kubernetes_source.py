"""The Kubernetes source against a TLS server that misbehaves as API servers do."""

import contextlib
import subprocess
import sys
import threading

import pytest

from lab.servers import free_port, wait_until
from nccl_exporter.events.base import CollectorHealth, Dropped
from nccl_exporter.events.schedulers import Pod, PodsSeen
from nccl_exporter.sources.kubernetes import KubernetesSource
from tests.support.kubernetes_api import CUT, END, ApiServer, api_pod, uid

OWNER = "/apis/batch/v1/namespaces/team/jobs/train"


class Seen(list):
    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    def wait_for_pods(self, condition):
        def met():
            return any(condition({pod.name: pod for pod in event.pods}) for event in self.of(PodsSeen)[-1:])

        wait_until(met, lambda: str(self), interval=0.02)

    def wait_for_health(self, up):
        def met():
            return next((health for health in self.of(CollectorHealth)[-1:] if health.up == up), None)

        return wait_until(met, lambda: str(self), interval=0.02)


@pytest.fixture
def api(tmp_path):
    with ApiServer(tmp_path / "account") as server:
        server.pods = [api_pod(1)]
        (tmp_path / f"pods/team_train-1_{uid(1)}").mkdir(parents=True)
        yield server


@contextlib.contextmanager
def watching(api, environ=None):
    logs, environ = str(api.account.with_name("pods")), api.environ if environ is None else environ
    source = KubernetesSource("gpu-7", pod_logs=logs, service_account=str(api.account), environ=environ)
    seen, stop = Seen(), threading.Event()
    thread = threading.Thread(target=source.run, args=(seen.append, stop))
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join(10)
        assert not thread.is_alive()


def test_one_list_and_one_watch_follow_the_node(api):
    api.owners[OWNER] = {"parallelism": 1}
    with watching(api) as seen:
        seen.wait_for_health(True)
        assert seen[0] == PodsSeen((Pod(uid(1), "team", "train-1", "job/train"),))
        api.events.put(("ADDED", api_pod(2, annotations={"nccl-exporter/stall-after": "soon"})))
        api.events.put(("DELETED", api_pod(1)))
        seen.wait_for_pods(lambda pods: pods["train-1"].deleting and not pods["train-2"].deleting)
    assert [request["fieldSelector"] for request in api.requests] == ["spec.nodeName=gpu-7"] * 2
    (dropped,) = seen.of(Dropped)
    assert "team/train-2: nccl-exporter/stall-after must be a duration" in dropped.detail


@pytest.mark.parametrize(
    ("spec", "has_siblings"),
    [({"parallelism": 1}, False), ({"parallelism": 4}, True), ({"completions": 8}, True), (None, True)],
)
def test_the_owner_is_asked_once_whether_it_has_other_pods(api, spec, has_siblings):
    api.owners |= {OWNER: spec} if spec else {}
    with watching(api) as seen:
        api.events.put(("ADDED", api_pod(2)))
        seen.wait_for_pods(lambda pods: len(pods) == 2)
        seen.wait_for_health(True)
    assert [pod.has_siblings for pod in seen.of(PodsSeen)[-1].pods] == [has_siblings] * 2
    assert api.owner_requests == [OWNER]


@pytest.mark.parametrize("ending", [END, CUT])
def test_a_watch_resumes_from_its_bookmark_with_the_new_token(api, ending):
    with watching(api) as seen:
        seen.wait_for_health(True)
        api.rotate_token("second")
        for event in (("BOOKMARK", {"metadata": {"resourceVersion": "77"}}), ending, ("ADDED", api_pod(2))):
            api.events.put(event)
        seen.wait_for_pods(lambda pods: set(pods) == {"train-1", "train-2"})
        seen.wait_for_health(True)
    assert [request["resourceVersion"] for request in api.watches()] == ["1", "77"]
    assert len(api.lists()) == 1


def test_410_gone_lists_again_and_finds_what_was_missed(api):
    with watching(api) as seen:
        seen.wait_for_health(True)
        api.pods, api.version = [api_pod(2)], "90"
        api.events.put(("ERROR", {"kind": "Status", "status": "Failure", "code": 410, "message": "too old"}))
        seen.wait_for_pods(lambda pods: pods["train-1"].deleting and "train-2" in pods)
        wait_until(lambda: api.watches()[-1]["resourceVersion"] == "90", "the new watch", interval=0.02)
    assert all(health.up for health in seen.of(CollectorHealth))


def test_a_refusal_is_reported_and_known_pods_keep_their_workload(api):
    with watching(api) as seen:
        seen.wait_for_health(True)
        api.refusal = 403
        api.events.put(END)
        health = seen.wait_for_health(False)
        assert health.expected
        assert "list and watch pods" in health.detail
        api.account.with_name("pods").joinpath(f"other_late_{uid(3)}").mkdir()
        seen.wait_for_pods(lambda pods: pods.get("late") == Pod(uid(3), "other", "late") and pods["train-1"].workload)
        api.refusal = None
        seen.wait_for_health(True)


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("port", "cannot reach"), ("token", "cannot read the service account"), ("ca", "CERTIFICATE_VERIFY_FAILED")],
)
def test_without_the_api_pods_are_known_by_their_log_folders(api, tmp_path, fault, detail):
    if fault == "port":
        api.environ["KUBERNETES_SERVICE_PORT"] = str(free_port())
    elif fault == "token":
        (api.account / "token").unlink()
    else:
        with ApiServer(tmp_path / "other") as other:
            (other.account / "ca.crt").replace(api.account / "ca.crt")
    with watching(api) as seen:
        assert detail in seen.wait_for_health(False).detail
    assert seen.of(PodsSeen) == [PodsSeen((Pod(uid(1), "team", "train-1"),))]
    assert api.requests == []


def test_a_wrong_node_name_is_a_fault_and_ends_no_job(api):
    api.pods = []
    with watching(api) as seen:
        assert "--node.name" in seen.wait_for_health(False).detail
    assert not seen.of(PodsSeen)[-1].pods[0].deleting


def test_outside_kubernetes_it_is_not_expected_and_loads_no_tls(tmp_path):
    script = f"""
import sys, threading
from nccl_exporter.sources.kubernetes import KubernetesSource
stop = threading.Event()
stop.set()
KubernetesSource("n", pod_logs={str(tmp_path / "none")!r}, environ={{}}).run(lambda e: print(e.up, e.expected), stop)
print("ssl" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"] * 3
