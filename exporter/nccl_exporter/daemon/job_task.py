"""The task that a job's own daemon was started beside, and with which it ends."""

from nccl_exporter.live.snapshot import Snapshot
from nccl_exporter.sources.procfs import Procfs


class JobTask:
    def __init__(self, pid: int, slurm_id: str | None) -> None:
        self._pid, self._slurm_id = pid, slurm_id
        self._started = self._start_ticks()

    def is_over(self, snapshot: Snapshot) -> bool:
        """Where each rank is a task, this one may be the rank that died, while its siblings wait for it."""
        if self._started is not None and self._start_ticks() == self._started:
            return False
        return all(rank.exit for job in snapshot.jobs if job.slurm_id == self._slurm_id for rank in job.ranks)

    def _start_ticks(self) -> int | None:
        try:
            stat = Procfs().stat(self._pid)
        except OSError:
            return None
        return None if stat.state == "Z" else stat.start_ticks
