"""Whether a pod's Job or StatefulSet has other pods. They may be on any node, so only the owner itself can tell."""

from functools import lru_cache

from nccl_exporter.sources.kubernetes.api import OWNER_KINDS, ApiError, PodApi
from nccl_exporter.sources.kubernetes.objects import Metadata

_OWNERS_KEPT = 1024


class Owners:
    """Each is asked for once, so that a job keeps its name. `api` must not be the one that holds the watch."""

    def __init__(self, api: PodApi) -> None:
        self._api = api
        self._has_several = lru_cache(_OWNERS_KEPT)(self._ask)

    def has_several_pods(self, pod: Metadata) -> bool:
        owners = (each for each in pod.owner_references if each.controller and each.kind in OWNER_KINDS)
        return any(self._has_several(owner.kind, pod.namespace, owner.name, owner.uid) for owner in owners)

    def _ask(self, kind: str, namespace: str, name: str, _uid: str) -> bool:
        try:
            spec = self._api.owner(kind, namespace, name)
        except ApiError:
            return True  # A longer name does less harm than two jobs under one.
        return max(spec.parallelism, spec.completions or 1, spec.replicas) > 1
