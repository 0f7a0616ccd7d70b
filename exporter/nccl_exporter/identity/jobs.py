"""Names a job so that every node arrives at the same name with no coordination."""

import posixpath
import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from nccl_exporter import limits
from nccl_exporter.events.base import JobKey
from nccl_exporter.events.probe import ProbeRecord
from nccl_exporter.events.ranks import Process
from nccl_exporter.events.schedulers import Pod, SlurmJob
from nccl_exporter.parsers.log_paths import is_inspector_log, pod_of_log, worker_of
from nccl_exporter.text import printable

_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[?::1?\]?):\d*$")
# Run ids that people copy from examples, so that unrelated jobs have them.
_STOCK_ID = re.compile(r"\d{1,3}|1234|12345|123456|default|test|train|job|run|id", re.IGNORECASE)


class LogOrigin(NamedTuple):
    """What a log's path alone tells."""

    name: str
    local_rank: int | None = None
    pod: Pod | None = None


def job_key(namespace: str, name: str) -> JobKey:
    # Long paths differ at the end.
    if len(name) > limits.LABEL_CHARS:
        name = "..." + name[3 - limits.LABEL_CHARS :]
    return JobKey(printable(namespace), printable(name))


def is_own_run_id(run_id: str) -> bool:
    return run_id not in ("none", "") and not _STOCK_ID.fullmatch(run_id)


def rendezvous(env: Mapping[str, str], record: ProbeRecord | None) -> str | None:
    if record and record.rendezvous:
        return record.rendezvous.removeprefix("tcp://")
    return f"{env['MASTER_ADDR']}:{env.get('MASTER_PORT', '')}" if env.get("MASTER_ADDR") else None


def job_of_rank(
    process: Process, env: Mapping[str, str], address: str | None, pod: Pod | None, slurm: SlurmJob | None, node: str
) -> JobKey:
    """The namespace comes from the scheduler alone; the job may choose only its name."""
    namespace = pod.namespace if pod else slurm.account if slurm else ""
    if chosen := env.get("NCCL_EXPORTER_JOB"):
        return job_key(namespace, chosen)
    host = pod.name if pod else process.pod_uid or node
    loopback = address is not None and _LOOPBACK.match(address) is not None
    if address is None and process.launcher and not process.pod_uid:
        address = f"{host}/pid-{process.launcher}"
    elif address is None or loopback:
        address = host + (f":{address.rpartition(':')[2]}" if address else "")
    if slurm_id := _slurm_id(process, env, slurm):
        return job_key(namespace, f"slurm-{slurm_id}/{address}" if process.ray else f"slurm-{slurm_id}")
    if pod and pod.workload:
        if process.ray or pod.hosts_many_jobs:
            return job_key(namespace, f"{pod.workload}/{address}")
        # Pods that each meet by themselves are separate worlds: a sweep, or replicas of a server.
        # Older PyTorchJob operators give the master `localhost` although workers do join it.
        on_loopback = loopback and not pod.workload.startswith("pytorchjob/")
        holds_the_world = "LOCAL_WORLD_SIZE" in env and env["LOCAL_WORLD_SIZE"] == env.get("WORLD_SIZE")
        alone = on_loopback or (pod.has_siblings and holds_the_world)
        return job_key(namespace, f"{pod.workload}/{pod.name}" if alone else pod.workload)
    run_id = env.get("TORCHELASTIC_RUN_ID", "none")
    if run_id in ("none", ""):
        return job_key(namespace, address)
    # The master's port changes at each restart.
    host_of_master = address.rpartition(":")[0] or address
    return job_key(namespace, run_id if is_own_run_id(run_id) else f"{run_id}/{host_of_master}")


def _slurm_id(process: Process, env: Mapping[str, str], slurm: SlurmJob | None) -> str | None:
    """Slurm inside a pod may make no cgroups, and no controller can be asked from outside."""
    if slurm:
        return slurm.job_id
    return (env.get("SLURM_JOB_ID") if process.pod_uid else None) or process.slurm_id


def origin_of_log(path: str, trusted_folders: Container[str]) -> LogOrigin:
    if pod := pod_of_log(path, trusted_folders):
        return LogOrigin(pod.name, pod=pod)
    if worker := worker_of(path):
        return LogOrigin(worker.run, local_rank=worker.local_rank)
    if is_inspector_log(path):
        return LogOrigin(posixpath.dirname(path))
    return LogOrigin(path)
