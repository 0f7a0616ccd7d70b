"""Builds the sources that the settings ask for, and keeps each running in a thread of its own."""

import threading
import time

from nccl_exporter.config import Settings
from nccl_exporter.daemon.journal import log
from nccl_exporter.events.base import CollectorHealth, Emit
from nccl_exporter.sources.base import Source
from nccl_exporter.sources.infiniband import InfinibandSource
from nccl_exporter.sources.kernel import KernelSource
from nccl_exporter.sources.kubernetes import KubernetesSource
from nccl_exporter.sources.logs import LogSource
from nccl_exporter.sources.nvml import NvmlSource
from nccl_exporter.sources.ranks.folder import ProbeFolderSource
from nccl_exporter.sources.ranks.processes import ProcessSource
from nccl_exporter.sources.slurm import SlurmSource
from nccl_exporter.sources.stacks import StackSource
from nccl_exporter.verdict.snapshot import Snapshot

_RESTART_AFTER = 5.0
_STOP_WITHIN = 5.0


class Sources:
    def __init__(self, settings: Settings) -> None:
        on = settings.collectors
        logs = LogSource(settings.logs, step_patterns=settings.step_patterns)
        self._processes = ProcessSource(
            settings.procfs, use_probe="probe" in on, follow_logs=logs.follow if "logs" in on else None
        )
        self._stacks = StackSource(settings.procfs, native=settings.native_stacks)
        every: list[Source] = [
            KubernetesSource(settings.node),
            SlurmSource(settings.node, sysfs=settings.sysfs),
            self._processes,
            ProbeFolderSource(settings.probe_dir),
            logs,
            NvmlSource(
                interval=settings.nvml_interval,
                library=settings.nvml_library,
                release_file=settings.nvml_release_file,
                sysfs=settings.sysfs,
            ),
            self._stacks,
            InfinibandSource(settings.sysfs),
            KernelSource(),
        ]
        self._sources = [source for source in every if source.name in on]
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, emit: Emit) -> None:
        for source in self._sources:
            # A daemon thread, so that one stuck on a mount or in a driver does not hold up the exit.
            thread = threading.Thread(target=self._keep_running, args=(source, emit), name=source.name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def _keep_running(self, source: Source, emit: Emit) -> None:
        last_failure = ""
        while not self._stop.is_set():
            try:
                source.run(emit, self._stop)
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
                if failure != last_failure:
                    log.exception("collector %s failed, and will start again", source.name)
                last_failure = failure
                emit(CollectorHealth(source.name, False, failure))
            self._stop.wait(_RESTART_AFTER)

    def steer(self, snapshot: Snapshot) -> None:
        """Costly looks are taken only where the verdict needs them."""
        self._processes.quiet_ranks = snapshot.quiet_ranks
        self._processes.gpu_pids = {pid for gpu in snapshot.gpus.readings for pid in gpu.pids}
        self._stacks.request(snapshot.stack_requests)

    def stop(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + _STOP_WITHIN
        # Only NVML has anything to put away: its child must let go of the driver gently.
        for thread in self._threads:
            if thread.name == "nvml":
                thread.join(deadline - time.monotonic())
