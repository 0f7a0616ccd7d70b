"""What a log's path tells, by the layouts of those who write logs.

torchrun --log-dir   RUN/attempt_N/LOCAL_RANK/stdout.log
the kubelet          PODS/NAMESPACE_POD_UID/CONTAINER/RESTARTS.log
Docker               ID/ID-json.log
NCCL Inspector       FOLDER/HOST-pidN.log
"""

import re
from collections.abc import Container
from typing import NamedTuple

from msgspec import Struct

from nccl_exporter.events.schedulers import Pod

POD_LOGS = "/var/log/pods"

_TORCHRUN = re.compile(r"(?:(?P<run>.*)/)?attempt_(?P<attempt>\d{1,9})/(?:(?P<local_rank>\d{1,4})/[^/]+$)?", re.DOTALL)
_KUBELET = re.compile(
    r"(?:(?P<pods>.*)/)?(?P<pod>[^/_]+_[^/_]+_[^/_]+)/[^/]+/(?P<restarts>\d{1,9})\.log(?P<rotated>[^/]*)", re.DOTALL
)
# No namespace or pod name holds an underscore.
_POD_FOLDER = re.compile(r"([a-z0-9-]+)_([a-z0-9.-]+)_([0-9a-f-]+)")
_UID_LENGTHS = range(32, 37)  # A static pod's UID is a hash with no dashes.
_DOCKER = re.compile(r"/([^/]+)/\1-json\.log$")
_INSPECTOR = re.compile(r"/[^/]+-pid\d+\.log$")


class Worker(NamedTuple):
    run: str  # the folder that holds the attempts
    local_rank: int


class Attempt(Struct, frozen=True, gc=False):
    """torchrun and the kubelet give each restart files of its own."""

    launcher: str  # the same for all files of one launcher, across its restarts
    number: int

    @classmethod
    def of(cls, path: str) -> "Attempt":
        if found := _TORCHRUN.match(path):
            return cls(f"{found['run'] or ''}/", int(found["attempt"]))
        # Pods' folders are copied anywhere, so only a whole UID tells their restarts from logs numbered by rank.
        if (found := _KUBELET.fullmatch(path)) and pod_of_folder(found["pod"]):
            return cls(path[: found.start("restarts")], int(found["restarts"]))
        return cls(path, 0)


def worker_of(path: str) -> Worker | None:
    """The one worker of torchrun that a file belongs to."""
    found = _TORCHRUN.match(path)
    return Worker(found["run"] or "", int(found["local_rank"])) if found and found["local_rank"] else None


def pod_of_log(path: str, trusted_folders: Container[str]) -> Pod | None:
    """A path names a pod, and so a namespace, only in a folder where no tenant can make up such a name."""
    found = _KUBELET.fullmatch(path)
    return _pod(found["pod"]) if found and found["pods"] in trusted_folders else None


def pod_of_folder(name: str) -> Pod | None:
    pod = _pod(name)
    return pod if pod and len(pod.uid) in _UID_LENGTHS else None


def _pod(folder: str) -> Pod | None:
    found = _POD_FOLDER.fullmatch(folder)
    return Pod(uid=found[3], namespace=found[1], name=found[2]) if found else None


def is_runtime_log(path: str) -> bool:
    """Whether it has the shape of the file that a container runtime is writing."""
    found = _KUBELET.fullmatch(path)
    return bool((found and not found["rotated"]) or _DOCKER.search(path))


def is_inspector_log(path: str) -> bool:
    return _INSPECTOR.search(path) is not None
