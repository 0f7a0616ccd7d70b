"""Emits the node's pods whenever they change, with or without the API server."""

import os
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nccl_exporter.events.base import CollectorHealth, Emit
from nccl_exporter.events.schedulers import Pod, PodsSeen
from nccl_exporter.parsers.log_paths import POD_LOGS
from nccl_exporter.sources.base import Source, poll
from nccl_exporter.sources.kubernetes.table import PodTable, pods_from_folders

if TYPE_CHECKING:
    from nccl_exporter.sources.kubernetes.watcher import Watcher

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

_PASS_SECONDS = 1.0
_ABSENT_SECONDS = 10.0
_FIRST_ANSWER_SECONDS = 5.0


class KubernetesSource(Source):
    name = "kubernetes"

    def __init__(
        self,
        node: str,
        *,
        pod_logs: str = POD_LOGS,
        service_account: str = SERVICE_ACCOUNT,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self._node, self._pod_logs, self._service_account = node, pod_logs, Path(service_account)
        self._host = environ.get("KUBERNETES_SERVICE_HOST", "")
        self._port = environ.get("KUBERNETES_SERVICE_PORT", "443")
        self._table = PodTable()
        self._lock = threading.Lock()
        self._sent: tuple[Pod, ...] = ()

    def run(self, emit: Emit, stop: threading.Event) -> None:
        if not self._host:
            poll(partial(self._publish, None), emit, stop)
            return
        # Imported here: TLS and HTTP cost memory that a node outside Kubernetes should not pay.
        from nccl_exporter.sources.kubernetes.api import PodApi
        from nccl_exporter.sources.kubernetes.owners import Owners
        from nccl_exporter.sources.kubernetes.watcher import Watcher

        connect = partial(PodApi, self._host, int(self._port), self._service_account, self._node)
        watcher = Watcher(connect(), Owners(connect()), self._table, self._lock, self._folders)
        watcher.start(emit)
        try:
            # A pod that is first known without its workload would make its job change names.
            watcher.settled.wait(_FIRST_ANSWER_SECONDS)
            poll(partial(self._publish, watcher), emit, stop)
        finally:
            watcher.close()

    def _publish(self, watcher: "Watcher | None", emit: Emit) -> float:
        folders = self._folders()
        with self._lock:
            pods = self._table.merged(folders, time.monotonic())
            health = self._health(watcher, bool(folders))
        if pods != self._sent:
            self._sent = pods
            emit(PodsSeen(pods))
        emit(health)
        return _PASS_SECONDS if watcher or folders else _ABSENT_SECONDS

    def _health(self, watcher: "Watcher | None", has_folders: bool) -> CollectorHealth:
        if watcher is None:
            detail = "not running in a pod: pods are known by name only" if has_folders else "not a Kubernetes node"
            return CollectorHealth(self.name, up=False, detail=detail, expected=False)
        problem = watcher.problem()
        if problem is None and not self._table.has_live_pods():  # our own pod should be among them
            problem = f"the API server knows no pod on node {self._node}: set --node.name to the Node's name"
        return CollectorHealth(self.name, up=problem is None, detail=problem or "")

    def _folders(self) -> dict[str, Pod]:
        try:
            return pods_from_folders(os.listdir(self._pod_logs))
        except OSError:  # the log collector reports a folder that it may not read
            return {}
