"""The table of sources. A row gives a source its flag, its thread, its health metrics and its line in `doctor`.

Each factory imports its own source, so that only a daemon pays for one, and only when it is switched on.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from nccl_exporter.settings import Settings

if TYPE_CHECKING:
    from nccl_exporter.sources.base import Source

Built = Mapping[str, "Source"]  # the sources of earlier rows that are switched on


class Collector(NamedTuple):
    summary: str
    build: Callable[[Settings, Built], "Source"]
    default: bool = True
    remedy: str = ""  # what `doctor` advises when it is down


def _logs(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.logs import LogSource

    return LogSource(settings.logs, step_patterns=settings.step_patterns)


def _nvml(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.nvml import NvmlSource

    return NvmlSource(
        interval=settings.nvml_interval,
        library=settings.nvml_library,
        release_file=settings.nvml_release_file,
        sysfs=settings.sysfs,
        procfs=settings.procfs,
    )


def _processes(settings: Settings, built: Built) -> "Source":
    from nccl_exporter.sources.logs import LogSource
    from nccl_exporter.sources.ranks.processes import ProcessSource

    logs = built.get("logs")
    follow = logs.follow if isinstance(logs, LogSource) else None
    use_probe = "probe" in settings.collectors
    return ProcessSource(settings.procfs, use_probe=use_probe, own_user_only=settings.own_user_only, follow_logs=follow)


def _probe(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.ranks.folder import ProbeFolderSource

    return ProbeFolderSource(settings.probe_dir)


def _stacks(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.stacks import StackSource

    return StackSource(settings.procfs, native=settings.native_stacks)


def _kubernetes(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.kubernetes import KubernetesSource

    return KubernetesSource(settings.node)


def _slurm(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.slurm import SlurmSource

    return SlurmSource(settings.node, sysfs=settings.sysfs)


def _infiniband(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.infiniband import InfinibandSource

    return InfinibandSource(settings.sysfs)


def _kernel(settings: Settings, _: Built) -> "Source":
    from nccl_exporter.sources.kernel import KernelSource

    return KernelSource()


COLLECTORS = {
    "logs": Collector(
        "follow training logs", _logs, remedy="Give the exporter read access: /var/log/pods needs group 0."
    ),
    "nvml": Collector(
        "read GPU health", _nvml, remedy="Run where the driver's library is mounted, or name it with --nvml.library."
    ),
    "processes": Collector(
        "find ranks in /proc", _processes, remedy="Or have probes write to a shared folder, and pass it as --probe.dir."
    ),
    "probe": Collector(
        "read the probes inside ranks", _probe, remedy="Create the folder, and let the exporter read it."
    ),
    "stacks": Collector("take py-spy stacks of stalled ranks", _stacks),
    "kubernetes": Collector(
        "map pods to workloads", _kubernetes, remedy="Its service account must be allowed to list and watch pods."
    ),
    "slurm": Collector("map Slurm jobs to accounts", _slurm),
    "infiniband": Collector(
        "read the state and counters of RDMA ports",
        _infiniband,
        remedy="In a container, mount all of the host's /sys, and name it with --path.sysfs.",
    ),
    "kernel": Collector(
        "read Xids and OOM kills from the kernel log",
        _kernel,
        default=False,
        remedy="Reading /dev/kmsg needs CAP_SYSLOG and the device: the chart's `full` profile.",
    ),
}


def build_sources(settings: Settings) -> Built:
    built: dict[str, Source] = {}
    for name, collector in COLLECTORS.items():
        if name in settings.collectors:
            built[name] = collector.build(settings, built)
    return built
