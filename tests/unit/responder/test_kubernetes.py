"""What is asked of Kubernetes. tests/cluster has the same against a real API server."""

import msgspec
import pytest

from nccl_exporter.responder.actions.kubernetes import Kubernetes
from nccl_exporter.responder.actions.plan import Refused
from nccl_exporter.responder.records import Action
from tests.support.inspected import stalled
from tests.support.responding import break_port, kill_all, responding, restart

ACTIONS = (Action.EVENT, Action.CONDITION, Action.DELETE_POD)
ENABLED, DISABLED = ({"nccl-exporter/actions": word} for word in ("enabled", "disabled"))
OWNER = {"apiVersion": "batch/v1", "kind": "Job", "name": "llama", "uid": "u", "controller": True}
POD, NAMESPACE = "namespaces/research/pods/llama-1", "namespaces/research"


def job(failed=0, owners=(), **spec):
    metadata = {"name": "llama", "ownerReferences": owners, "labels": {"jobset.sigs.k8s.io/replicatedjob-name": "node"}}
    return {"metadata": metadata, "spec": {"parallelism": 2} | spec, "status": {"failed": failed}}


class Api:
    own_namespace = "nccl-exporter"

    def __init__(self):
        self.changes, self.objects = [], {NAMESPACE: {"metadata": {}}}
        self.exporters, self.owners = [], {"batch/v1 Job": job()}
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

    async def get_owner(self, kind, namespace, owner):
        return msgspec.convert(self.owners[f"{owner.api_version} {owner.kind}"], kind)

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


def on_exit(action, operator, *values):
    return {"action": action, "onExitCodes": {"operator": operator, "values": values}}


def in_jobset(policy, status=(), parent=None, **spec):
    reference = OWNER | {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    metadata = {"name": "llama", "ownerReferences": [OWNER | {"kind": parent}] if parent else []}
    jobset = {"metadata": metadata, "spec": {"failurePolicy": policy}, "status": dict(status)}
    return {"jobset.x-k8s.io/v1alpha2 JobSet": jobset, "batch/v1 Job": job(owners=[reference], backoffLimit=0, **spec)}


def volcano(retries=0, **spec):
    return {"batch.volcano.sh/v1alpha1 Job": {"spec": spec, "status": {"retryCount": retries}}}


RESTART = {"event": "PodEvicted", "action": "RestartJob"}
FAIL = {"action": "FailJobSet"}
OWNERS = [
    ({"batch/v1 Job": job(backoffLimit=0)}, "backoffLimit of at least 2, and has 0"),
    ({"batch/v1 Job": job(parallelism=8)}, "backoffLimit of at least 8, and has 6"),
    ({"batch/v1 Job": job(failed=5)}, "backoffLimit of at least 7"),
    ({"batch/v1 Job": job(failed=4)}, None),
    ({"batch/v1 Job": job(backoffLimit=2**31 - 1, backoffLimitPerIndex=0)}, "backoffLimitPerIndex of at least 1"),
    ({"batch/v1 Job": job(backoffLimit=2**31 - 1, backoffLimitPerIndex=1)}, None),
    ({"batch/v1 Job": job(podFailurePolicy={"rules": [on_exit("FailJob", "NotIn", 0, 143)]})}, "podFailurePolicy has FailJob"),
    ({"batch/v1 Job": job(podFailurePolicy={"rules": [on_exit("FailJob", "In", 42)]})}, None),
    (in_jobset(None), "it needs a failurePolicy"),
    (in_jobset(None, parent="TrainJob"), "its TrainJob's runtime needs a failurePolicy"),
    (in_jobset({"maxRestarts": 3}), None),
    (in_jobset({"maxRestarts": 3}, {"restartsCountTowardsMax": 3}), "maxRestarts of at least 4"),
    (in_jobset({"maxRestarts": 1}, {"replicatedJobsStatus": [{"jobRestartsCountTowardsMax": [0, 1]}]}), "at least 2"),
    (in_jobset({"rules": [{"action": "RestartJobSetAndIgnoreMaxRestarts"}]}), None),
    (in_jobset({"maxRestarts": 3, "rules": [FAIL]}), "FailJobSet"),
    (in_jobset({"maxRestarts": 3, "rules": [FAIL | {"onJobFailureMessagePatterns": ["x"]}]}), "FailJobSet"),
    (in_jobset({"maxRestarts": 3, "rules": [FAIL | {"targetReplicatedJobs": ["driver"]}]}), None),
    (in_jobset({"maxRestarts": 3, "rules": [FAIL | {"onJobFailureReasons": ["PodFailurePolicy"]}]}), None),
    (volcano(), "PodEvicted with RestartJob"),
    (volcano(policies=[RESTART]), None),
    (volcano(policies=[{"events": ["*"], "action": "RestartJob"}], retries=1), None),
    (volcano(policies=[RESTART], retries=2), "maxRetry of at least 4"),
    (volcano(policies=[RESTART], tasks=[{"name": "worker", "policies": [RESTART | {"action": "AbortJob"}]}]), "PodEvicted"),
    ({"apps/v1 StatefulSet": None}, None),
    ({"kubeflow.org/v1 PyTorchJob": None}, "not known whether PyTorchJob"),
]  # fmt: skip


@pytest.mark.parametrize(("owners", "reason"), OWNERS)
def test_a_pod_is_deleted_only_if_its_owner_would_start_the_job_again(tmp_path, owners, reason):
    api = Api()
    api.owners, (version, kind) = owners, [*owners][-1].split()
    reference = OWNER | {"apiVersion": version, "kind": kind}
    api.objects[POD]["metadata"] |= {"ownerReferences": [reference], "annotations": {"volcano.sh/task-spec": "worker"}}
    refusal = respond(tmp_path, api).get("delete-pod")
    assert reason in refusal if reason else refusal is None
    assert any(method == "DELETE" for method, _, _ in api.changes) == (reason is None)


def test_the_restarts_of_its_peers_containers_count_against_a_jobs_limit(tmp_path):
    api = Api()
    api.objects[f"{NAMESPACE}/pods/llama-0"]["status"] = {"containerStatuses": [{"restartCount": 3}]}
    assert "at least 8" in respond(tmp_path, api)["delete-pod"]


@pytest.mark.parametrize(
    ("after", "seconds", "result"), [(restart, 20, "done"), (lambda job: kill_all(job, exit_code=1), 1800, "failed")]
)
def test_a_deletion_is_done_only_once_the_job_runs_again(tmp_path, after, seconds, result):
    job = stalled(lambda job: job.halt(1), layout=(1, 1, 2), per_node=1, start=1000)
    with responding(job, tmp_path, {Action.DELETE_POD: Kubernetes(Api(), ())}) as scene:
        scene.page()
        scene.follow(50)
        job.resume()  # as ranks that give up seem to do
        scene.follow(10)
        assert [each.result for each in scene.actions] == ["started"]
        after(job)
        scene.follow(seconds)
        assert [each.result for each in scene.actions] == [result]
