"""Keeps a PodTable in step with the API server, through reconnects and expired versions."""

import random
import threading
import time
from collections.abc import Callable

from nccl_exporter.events.base import Dropped, Emit
from nccl_exporter.events.schedulers import Pod
from nccl_exporter.sources.kubernetes.api import ApiError, PodApi
from nccl_exporter.sources.kubernetes.objects import ApiPod, describe
from nccl_exporter.sources.kubernetes.owners import Owners
from nccl_exporter.sources.kubernetes.table import PodTable

_GONE = 410
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_STEADY_SECONDS = 10


class Watcher:
    """`lock` guards the table. `settled` is set once the first attempt has worked or failed."""

    def __init__(
        self, api: PodApi, owners: Owners, table: PodTable, lock: threading.Lock, folders: Callable[[], dict[str, Pod]]
    ) -> None:
        self._api, self._table, self._lock, self._folders = api, table, lock, folders
        self._owners = owners
        self._version = "0"
        self._must_list = True
        self._closed = threading.Event()
        self._problem: str | None = "the API server has not answered yet"
        self._thread: threading.Thread | None = None
        self.settled = threading.Event()

    def start(self, emit: Emit) -> None:
        self._thread = threading.Thread(target=self._run, args=(emit,), name="kubernetes-watch", daemon=True)
        self._thread.start()

    def problem(self) -> str | None:
        """Why the table may be out of date. Raises if the thread has died, so that the source is restarted."""
        if self._thread and not self._thread.is_alive():
            raise RuntimeError("the watch of pods has crashed")
        return self._problem

    def close(self) -> None:
        self._closed.set()
        self._api.interrupt()

    def _run(self, emit: Emit) -> None:
        pause = _FIRST_PAUSE
        while not self._closed.is_set():
            started = time.monotonic()
            try:
                self._follow(emit)
            except ApiError as error:
                self._failed(error)
            # Even a clean end backs off when it comes at once, or a broken proxy would make us spin.
            steady = time.monotonic() - started > _STEADY_SECONDS
            pause = _FIRST_PAUSE if steady else min(2 * pause, _LONGEST_PAUSE)
            self._closed.wait(random.uniform(pause / 2, pause))

    def _follow(self, emit: Emit) -> None:
        if self._must_list:
            self._list(emit)
        for kind, api_pod in self._api.watch(self._version):
            if self._closed.is_set():
                return
            if api_pod is None:
                self._problem = None
                self.settled.set()
                continue
            self._version = api_pod.metadata.resource_version
            if kind == "DELETED":
                pod, _ = self._describe(api_pod)
                with self._lock:
                    self._table.delete(pod, time.monotonic())
            elif kind != "BOOKMARK":
                self._put(api_pod, emit)

    def _list(self, emit: Emit) -> None:
        folders_before = self._folders()
        # Should this list fail, the next takes any version: after a restore of etcd, ours lies in the future.
        not_older_than, self._version = self._version, "0"
        pod_list = self._api.list(not_older_than)
        api_pods = pod_list.items or []
        for api_pod in api_pods:
            self._put(api_pod, emit)
        with self._lock:
            self._table.keep_only({pod.metadata.uid for pod in api_pods}, folders_before, time.monotonic())
        self._version, self._must_list = pod_list.metadata.resource_version, False

    def _describe(self, api_pod: ApiPod) -> tuple[Pod, list[str]]:
        return describe(api_pod, self._owners.has_several_pods(api_pod.metadata))

    def _put(self, api_pod: ApiPod, emit: Emit) -> None:
        pod, problems = self._describe(api_pod)
        with self._lock:
            changed = self._table.put(pod)
        if changed and problems:
            detail = f"pod {pod.namespace}/{pod.name}: {'; '.join(problems)}"
            emit(Dropped("kubernetes", "bad_annotation", len(problems), detail))

    def _failed(self, error: ApiError) -> None:
        # After a lost connection the watch resumes where it was. After a refusal its version is in doubt.
        self._must_list |= error.status is not None
        if error.status != _GONE:
            self._problem = str(error)
            self.settled.set()
