"""Merges what the API says with the log folders' names, and remembers deleted pods. No I/O."""

from collections.abc import Iterable

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.events.schedulers import Pod
from nccl_exporter.parsers.log_paths import pod_of_folder

# Longer than a job's series outlive its ranks, so that they never lose their pod.
DELETED_SECONDS = 1800


def pods_from_folders(names: Iterable[str]) -> dict[str, Pod]:
    return {pod.uid: pod for pod in map(pod_of_folder, names) if pod}


class PodTable:
    def __init__(self) -> None:
        self._live: dict[str, Pod] = {}
        self._deleted: dict[str, tuple[Pod, float]] = {}

    def put(self, pod: Pod) -> bool:
        """Return whether the pod is new or changed."""
        changed = self._live.get(pod.uid) != pod
        self._live[pod.uid] = pod
        self._deleted.pop(pod.uid, None)
        return changed

    def delete(self, pod: Pod, now: float) -> None:
        self._live.pop(pod.uid, None)
        self._deleted.setdefault(pod.uid, (replace(pod, deleting=True), now))
        if len(self._deleted) > limits.DELETED_PODS:
            del self._deleted[next(iter(self._deleted))]

    def keep_only(self, listed: set[str], folders_before: dict[str, Pod], now: float) -> None:
        """What a full list lacks was deleted while we were not watching, or before we started."""
        for uid in self._live.keys() - listed:
            self.delete(self._live[uid], now)
        # With no pod in common we were told about some other node, and its silence proves nothing.
        if listed & folders_before.keys():
            for uid in folders_before.keys() - listed:
                if "-" in uid:  # the API knows a static pod under another UID
                    self.delete(folders_before[uid], now)

    def merged(self, folders: dict[str, Pod], now: float) -> tuple[Pod, ...]:
        self._deleted = {
            uid: (pod, when)
            for uid, (pod, when) in self._deleted.items()
            if uid in folders or now - when < DELETED_SECONDS
        }
        pods = folders | {uid: pod for uid, (pod, _) in self._deleted.items()} | self._live
        return tuple(pods[uid] for uid in sorted(pods))

    def has_live_pods(self) -> bool:
        return bool(self._live)
