"""What is asked of Kubernetes. tests/cluster has the same against a real API server."""

import msgspec
import pytest

from nccl_exporter.responder.actions.kubernetes import Kubernetes
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.responder.records import Action
from tests.support.inspected import stalled
from tests.support.responding import break_port, responding

ACTIONS = (Action.EVENT, Action.CONDITION, Action.DELETE_POD)
ENABLED, DISABLED = ({"nccl-exporter/actions": word} for word in ("enabled", "disabled"))
OWNER = {"apiVersion": "batch/v1", "kind": "Job", "name": "llama", "uid": "u", "controller": True}
POD, NAMESPACE = "namespaces/research/pods/llama-1", "namespaces/research"


class Api:
    own_namespace = "nccl-exporter"

    def __init__(self):
        self.changes, self.objects = [], {NAMESPACE: {"metadata": {}}}
        self.exporters = []
        self.objects["namespaces/nccl-exporter/pods"] = {"metadata": {}, "items": self.exporters}
        for n in range(2):
            spec = {"nodeName": f"llama-node-{n}"}
            metadata = {"uid": f"{n:08x}", "namespace": "research", "name": f"llama-{n}", "labels": ENABLED}
            pod = {"metadata": metadata | {"ownerReferences": [OWNER]}, "spec": dict(spec)}
            self.objects[f"{NAMESPACE}/pods/llama-{n}"] = pod
            self.exporters.append({"metadata": {}, "spec": spec, "status": {"podIP": f"192.0.2.{n}"}})

    async def get(self, kind, *path):
        if "/".join(path) not in self.objects:
            raise Refused("gone")
        return msgspec.convert(self.objects["/".join(path)], kind)

    async def change(self, method, document, *path):
        self.changes.append((method, "/".join(path), document))
        return ""


def respond(tmp_path, api, strike=lambda job: job.halt(5)):
    with responding(stalled(strike, start=1000), tmp_path, dict.fromkeys(ACTIONS, Kubernetes(api, ()))) as scene:
        scene.page()
        scene.follow(100)
        return {each.action: each.reason for each in scene.actions if each.result == "refused"}


def test_the_suspects_pod_and_its_owner_get_an_event_and_then_that_very_pod_is_deleted(tmp_path):
    api = Api()
    assert list(respond(tmp_path, api)) == ["condition"]
    *events, deletion = api.changes
    assert [(path, event["involvedObject"]["kind"]) for _, path, event in events] == [
        (f"{NAMESPACE}/events", "Pod"),
        (f"{NAMESPACE}/events", "Job"),
    ]
    assert deletion == ("DELETE", POD, {"preconditions": {"uid": "00000001"}})


def test_a_node_that_broke_down_gets_its_condition_before_its_pod_is_deleted(tmp_path):
    api = Api()
    assert respond(tmp_path, api, break_port) == {}
    assert [change[:2] for change in api.changes[2:]] == [("PATCH", "nodes/llama-node-1/status"), ("DELETE", POD)]


def test_with_no_suspect_only_the_workload_is_told(tmp_path):
    api = Api()
    assert "no rank or node" in respond(tmp_path, api, lambda job: job.hang_network(5))["delete-pod"]
    assert [event["involvedObject"]["kind"] for _, _, event in api.changes] == ["Job"]


@pytest.mark.parametrize(
    ("pod", "namespace", "reason"),
    [
        ({"labels": {}}, ENABLED, None),
        ({"labels": {}, "annotations": ENABLED}, DISABLED, None),
        ({"labels": {}}, {}, "has not opted in"),
        ({"labels": DISABLED}, ENABLED, "has opted out"),
        ({"uid": "a new pod's"}, {}, "not the one in the evidence"),
        ({"deletionTimestamp": "2026-01-01T00:00:00Z"}, {}, "being deleted"),
        ({"ownerReferences": []}, {}, "no owner"),
    ],
)
def test_which_pods_are_deleted(tmp_path, pod, namespace, reason):
    api = Api()
    api.objects[POD]["metadata"] |= pod
    api.objects[NAMESPACE]["metadata"]["labels"] = namespace
    refusal = respond(tmp_path, api).get("delete-pod")
    assert reason in refusal if reason else refusal is None
    assert any(method == "DELETE" for method, _, _ in api.changes) == (reason is None)


def test_a_no_on_the_first_ranks_pod_holds_for_the_whole_job(tmp_path):
    api = Api()
    api.objects[f"{NAMESPACE}/pods/llama-0"]["metadata"]["labels"] = DISABLED
    assert ("has opted out" in respond(tmp_path, api)["delete-pod"], api.changes) == (True, [])


def test_evidence_from_a_pod_that_only_poses_as_an_exporter_is_not_acted_on(tmp_path):
    api = Api()
    api.exporters.pop()
    assert all("is not a pod of nccl-exporter" in reason for reason in respond(tmp_path, api, break_port).values())
    assert api.changes == []
