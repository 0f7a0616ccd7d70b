"""The few fields of the API's objects that we decode. A pod's containers, which hold secrets, are skipped."""

import re

from msgspec import Struct, field

from nccl_exporter.events.schedulers import Pod
from nccl_exporter.identity.workloads import Owner, workload_of
from nccl_exporter.parsers.durations import parse_duration
from nccl_exporter.text import printable

STALL_AFTER_ANNOTATION = "nccl-exporter/stall-after"
PAGING_ANNOTATION = "nccl-exporter/paging"

_SWITCHES = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}
_SANDBOXES = re.compile(r"gvisor|runsc|kata|sandbox|microvm|firecracker")
# Labels or annotations; the first that a pod has counts. Kubernetes itself does not record who made a pod.
_OWNERS = ("nccl-exporter/owner", "yunikorn.apache.org/username", "owner", "user")
_QUEUES = (
    "nccl-exporter/queue",
    "kueue.x-k8s.io/queue-name",
    "kueue.x-k8s.io/local-queue-name",
    "volcano.sh/queue-name",
    "scheduling.volcano.sh/queue-name",
    "kai.scheduler/queue",
    "yunikorn.apache.org/queue",
)
_JOBSET_REPLICAS = "jobset.sigs.k8s.io/replicatedjob-replicas"


class OwnerReference(Struct, rename="camel"):
    kind: str
    name: str
    api_version: str = ""
    uid: str = ""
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


class ContainerStatus(Struct, rename="camel"):
    restart_count: int = 0


class PodStatus(Struct, rename="camel"):
    conditions: list[Condition] = []
    pod_ip: str = field(default="", name="podIP")
    container_statuses: list[ContainerStatus] = []

    @property
    def restarts(self) -> int:
        return sum(each.restart_count for each in self.container_statuses)


class PodSpec(Struct, rename="camel"):
    runtime_class_name: str = ""
    node_name: str = ""


class OwnerSpec(Struct):
    """Of a Job or a StatefulSet."""

    parallelism: int = 1
    completions: int | None = None
    replicas: int = 1


class ApiOwner(Struct):
    spec: OwnerSpec


class ApiPod(Struct):
    metadata: Metadata
    spec: PodSpec | None = None
    status: PodStatus | None = None


class PodList(Struct):
    metadata: Metadata
    items: list[ApiPod] | None = None


def describe(api_pod: ApiPod, owner_has_several: bool = False) -> tuple[Pod, list[str]]:
    """The pod, and what is wrong with its annotations."""
    metadata = api_pod.metadata
    controller = next((Owner(owner.kind, owner.name) for owner in metadata.owner_references if owner.controller), None)
    workload = workload_of(metadata.labels, controller)
    stall_after, paging, problems = _read_annotations(metadata.annotations)
    # An eviction by the kubelet and a node's shutdown set this condition, and delete nothing.
    disrupted = api_pod.status is not None and Condition("DisruptionTarget", "True") in api_pod.status.conditions
    pod = Pod(
        uid=metadata.uid,
        namespace=metadata.namespace,
        name=metadata.name,
        workload=workload.name if workload else None,
        hosts_many_jobs=workload is not None and workload.hosts_many_jobs,
        deleting=metadata.deletion_timestamp is not None or disrupted,
        stall_after=stall_after,
        paging=paging,
        # A LeaderWorkerSet's groups have names of their own.
        has_siblings=(owner_has_several or metadata.labels.get(_JOBSET_REPLICAS, "1") != "1")
        and not (workload and workload.name.startswith("lws/")),
        is_sandboxed=api_pod.spec is not None and _SANDBOXES.search(api_pod.spec.runtime_class_name) is not None,
        owner=_first_of(_OWNERS, metadata),
        queue=_first_of(_QUEUES, metadata),
    )
    return pod, problems


def _first_of(keys: tuple[str, ...], metadata: Metadata) -> str:
    values = (metadata.labels.get(key) or metadata.annotations.get(key) for key in keys)
    return printable(next(filter(None, values), ""))


def _read_annotations(annotations: dict[str, str]) -> tuple[float | None, bool, list[str]]:
    """One that cannot be read keeps its default."""
    problems = []
    stall_after = None
    if STALL_AFTER_ANNOTATION in annotations:
        try:
            stall_after = parse_duration(annotations[STALL_AFTER_ANNOTATION])
        except ValueError:
            problems.append(f"{STALL_AFTER_ANNOTATION} must be a duration above zero, such as 90s or 5m")
    paging = _SWITCHES.get(annotations.get(PAGING_ANNOTATION, "true").strip().lower())
    if paging is None:
        problems.append(f'{PAGING_ANNOTATION} must be "true" or "false"')
    return stall_after, paging is not False, problems
