"""The few fields of the API's objects that we decode. A pod's spec, which holds secrets, is skipped."""

from msgspec import Struct

from nccl_exporter.events.schedulers import Pod
from nccl_exporter.identity.workloads import Owner, settings_of, workload_of


class OwnerReference(Struct):
    kind: str
    name: str
    controller: bool = False


class Metadata(Struct, rename="camel"):
    uid: str = ""
    namespace: str = ""
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []


class Condition(Struct):
    type: str
    status: str


class PodStatus(Struct):
    conditions: list[Condition] = []


class ApiPod(Struct):
    metadata: Metadata
    status: PodStatus | None = None


class PodList(Struct):
    metadata: Metadata
    items: list[ApiPod] | None = None


def describe(api_pod: ApiPod) -> tuple[Pod, tuple[str, ...]]:
    """The pod, and what is wrong with its annotations."""
    metadata = api_pod.metadata
    controller = next((Owner(owner.kind, owner.name) for owner in metadata.owner_references if owner.controller), None)
    workload = workload_of(metadata.labels, controller)
    settings = settings_of(metadata.annotations)
    # An eviction by the kubelet and a node's shutdown set this condition, and delete nothing.
    disrupted = api_pod.status is not None and Condition("DisruptionTarget", "True") in api_pod.status.conditions
    pod = Pod(
        uid=metadata.uid,
        namespace=metadata.namespace,
        name=metadata.name,
        workload=workload.name if workload else None,
        hosts_many_jobs=workload is not None and workload.hosts_many_jobs,
        deleting=metadata.deletion_timestamp is not None or disrupted,
        stall_after=settings.stall_after,
        paging=settings.paging,
    )
    return pod, settings.problems
