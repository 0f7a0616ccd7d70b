"""Writes Events, sets a node's condition, and deletes a suspect's pod."""

from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial

from yarl import URL

from nccl_exporter.blame import RankEvidence
from nccl_exporter.responder.actions.kubernetes_api import KubernetesApi
from nccl_exporter.responder.actions.plan import OPT_IN, Case, Refused, Step, require_no_opt_out, require_opt_in
from nccl_exporter.responder.actions.restart_policies import require_restart
from nccl_exporter.responder.records import Action
from nccl_exporter.sources.kubernetes.objects import ApiPod, Metadata, OwnerReference, PodList

NODE_CONDITION = "NcclHardwareFault"
_MOST_PODS = 8


class Kubernetes:
    def __init__(self, api: KubernetesApi, namespaces: Collection[str]) -> None:
        self._api, self._namespaces = api, namespaces

    async def plan(self, action: Action, case: Case) -> list[Step]:
        ranks = list(case.job.ranks.values())
        if not all(rank.allocation and rank.allocation.pod_uid for rank in ranks):
            raise Refused("its ranks are not known to run in pods")
        await self._check_witnesses(case)
        if action is Action.CONDITION:
            return [self._condition(case)]
        verdict = case.job.verdict
        named = [case.job.ranks[rank] for rank in verdict.suspects]
        named = named or [rank for rank in ranks if rank.node == verdict.broken_node]
        in_each_pod = list({rank.pod: rank for rank in named}.values())
        if action is Action.DELETE_POD and not 0 < len(in_each_pod) <= _MOST_PODS:
            raise Refused(f"over {_MOST_PODS} pods are under suspicion" if named else "no rank or node can be named")
        found = [await self._opted_in_pod(rank, case) for rank in in_each_pod[:_MOST_PODS] or ranks[:1]]
        pods, peers = [each.metadata for each in found], []
        if ranks[0].pod not in {pod.name for pod in pods}:
            # Where a workload has several pod templates, its owner may have labelled only the first rank's.
            peers.append(await self._pod_of(ranks[0], case))
            require_no_opt_out(_own_word(peers[0].metadata))
        if action is Action.DELETE_POD:
            for each in found:
                await require_restart(self._api, each, peers)
            return list(map(self._deletion, pods))
        about = [OwnerReference("Pod", pod.name, api_version="v1", uid=pod.uid) for pod in pods if named]
        about += {owner.uid: owner for pod in pods for owner in pod.owner_references if owner.controller}.values()
        return [self._event(each, case) for each in about]

    async def _check_witnesses(self, case: Case) -> None:
        """In many clusters a tenant can have its own pod scraped, and so could pose as an exporter."""
        own = (await self._api.get(PodList, "namespaces", self._api.own_namespace, "pods")).items or ()
        node_at = {pod.status.pod_ip: pod.spec.node_name for pod in own if pod.status and pod.spec}
        for target in case.targets:
            if any(node_at.get(URL(url).host or "") != target.name for url in target.urls):
                where = f"a pod of {self._api.own_namespace} on that node"
                raise Refused(f"what Prometheus scrapes as the exporter of {target.name} is not {where}")

    async def _pod_of(self, rank: RankEvidence, case: Case) -> ApiPod:
        return await self._api.get(ApiPod, "namespaces", case.job.key.namespace, "pods", rank.pod)

    async def _opted_in_pod(self, rank: RankEvidence, case: Case) -> ApiPod:
        namespace, name, pod = case.job.key.namespace, rank.pod, await self._pod_of(rank, case)
        is_the_same = rank.allocation and pod.metadata.uid == rank.allocation.pod_uid
        if not is_the_same or not pod.spec or pod.spec.node_name != rank.node:
            raise Refused(f"the pod that is now called {name} is not the one in the evidence")
        if pod.metadata.deletion_timestamp:
            raise Refused(f"pod {name} is being deleted already")
        opted_in = self._namespaces
        if _own_word(pod.metadata) is None:
            word = _own_word((await self._api.get(ApiPod, "namespaces", namespace)).metadata)
            if word is not None:
                opted_in = [namespace] if word == "enabled" else []
        how = f"neither its pod nor its namespace has the label {OPT_IN}=enabled"
        require_opt_in(_own_word(pod.metadata), namespace, opted_in, how)
        return pod

    def _deletion(self, pod: Metadata) -> Step:
        options = {"preconditions": {"uid": pod.uid}}
        delete = partial(self._api.change, "DELETE", options, "namespaces", pod.namespace, "pods", pod.name)
        return Step(f"pod {pod.namespace}/{pod.name}", delete, once=f"pod {pod.uid}", awaits_restart=True)

    def _event(self, about: OwnerReference, case: Case) -> Step:
        namespace, now = case.job.key.namespace, _now()
        reference = {"apiVersion": about.api_version, "kind": about.kind, "name": about.name, "uid": about.uid}
        event = {
            "metadata": {"generateName": "nccl-exporter-"},
            "involvedObject": reference | {"namespace": namespace},
            "type": "Warning",
            "reason": "NcclJobStalled",
            "message": f"The job is stalled: {case.incident.summary} (incident {case.incident.id})",
            "source": {"component": "nccl-exporter"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        create = partial(self._api.change, "POST", event, "namespaces", namespace, "events")
        return Step(f"{about.kind.lower()} {namespace}/{about.name}", create)

    def _condition(self, case: Case) -> Step:
        condition = {
            "type": NODE_CONDITION,
            "status": "True",
            "reason": "BrokeDownAsAJobStalled",
            "message": f"{case.breakdown} (incident {case.incident.id})",
            "lastHeartbeatTime": _now(),
            "lastTransitionTime": _now(),
        }
        patch = {"status": {"conditions": [condition]}}
        node = case.broken_node
        return Step(f"node {node}", partial(self._api.change, "PATCH", patch, "nodes", node, "status"))


def _own_word(metadata: Metadata) -> str | None:
    return metadata.labels.get(OPT_IN, metadata.annotations.get(OPT_IN))


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
