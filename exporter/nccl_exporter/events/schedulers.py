"""What a scheduler says about the work on this node. Nothing here can be written by a running job."""

from collections.abc import Hashable

from msgspec import Struct

from nccl_exporter.events.base import Event


class Pod(Struct, frozen=True):
    uid: str
    namespace: str
    name: str
    workload: str | None = None  # None for a bare pod, and while only the log folder's name is known
    hosts_many_jobs: bool = False  # a Ray cluster: each world inside it is a job of its own
    deleting: bool = False
    stall_after: float | None = None
    paging: bool = True
    has_siblings: bool = False  # its workload has other pods like it, or may have
    is_sandboxed: bool = False  # it runs in a kernel of its own, so /proc does not show its processes
    owner: str = ""
    queue: str = ""


class PodsSeen(Event, frozen=True):
    """Every pod on this node."""

    pods: tuple[Pod, ...]

    def coalesce_key(self) -> Hashable:
        return "pods"


class PodsScanned(Event, frozen=True):
    """One whole look at /proc, by the UIDs of the pods whose processes it showed."""

    in_sight: frozenset[str]
    may_train: frozenset[str]  # they hold a launcher, a process group or a user of a GPU

    def coalesce_key(self) -> Hashable:
        return "pods scanned", self.may_train


class SlurmJob(Struct, frozen=True):
    cgroup_id: str  # as the cgroup path spells it: a job number, or an opaque SLUID
    job_id: str
    account: str
    terminating: bool = False
    owner: str = ""  # the user
    queue: str = ""  # the partition


class Allocation(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What a rank runs in, by its cgroup and the scheduler. Only this is ever acted on."""

    slurm_job: str = ""
    pod_uid: str = ""
    workload: str = ""  # of the pod
    is_shared: bool = False  # other jobs run in it too, or may
    open_mode: str = ""  # "a" or "t", if the Slurm job says whether to append to its logs or truncate them

    @property
    def place(self) -> tuple[str, str]:
        return self.slurm_job, self.pod_uid


class SlurmJobsSeen(Event, frozen=True):
    """Every Slurm job on this node."""

    jobs: tuple[SlurmJob, ...]

    def coalesce_key(self) -> Hashable:
        return "slurm"
