"""Emits the node's Slurm jobs, and decides when a job is worth a question to the controller.

A job's account is asked for once. Its state matters only when it is being ended, and that shows locally
first: a suspended job is frozen, and a cancelled one loses processes. A slow refresh catches the rest.
"""

import random
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nccl_exporter.events.base import CollectorHealth, Emit
from nccl_exporter.events.schedulers import SlurmJob, SlurmJobsSeen
from nccl_exporter.sources.base import Source, poll
from nccl_exporter.sources.slurm.cgroups import LocalJob, find_jobs
from nccl_exporter.sources.slurm.squeue import JobRecord, SqueueError, ask

_PASS_SECONDS = 2.0
_ABSENT_SECONDS = 10.0
_QUESTIONS_PER_PASS = 4
_REFRESH_SECONDS = 120.0
_MIN_GAP_SECONDS = 15.0
_SETTLED_SECONDS = 20.0  # younger processes come and go in a healthy job
_ENDED_SECONDS = 1800.0  # longer than a job's series outlive its ranks


@dataclass
class _Tracked:
    due: float
    asked_at: float | None = None
    record: JobRecord | None = None
    problem: str = ""
    failures: int = 0
    frozen: bool = False
    first_seen: dict[str, float] = field(default_factory=dict)  # by pid
    ended_at: float | None = None

    def observe(self, local: LocalJob, now: float) -> None:
        lost_a_process = any(
            pid not in local.pids and now - since >= _SETTLED_SECONDS for pid, since in self.first_seen.items()
        )
        if lost_a_process or local.frozen != self.frozen or not local.pids:
            self._ask_soon(now)
        self.first_seen = {pid: self.first_seen.get(pid, now) for pid in local.pids}
        self.frozen = local.frozen

    def answered(self, record: JobRecord, now: float) -> None:
        self.record, self.problem, self.failures, self.asked_at = record, "", 0, now
        # However many nodes a job has, together they ask about once in two seconds.
        self.due = now + max(_REFRESH_SECONDS, 2 * record.nodes) * random.uniform(0.75, 1.25)
        if record.terminating:  # a suspended job may resume
            self._ask_soon(now)

    def failed(self, problem: str, now: float) -> None:
        self.problem, self.asked_at = problem, now
        self.due = now + min(_PASS_SECONDS * 2**self.failures, _REFRESH_SECONDS) * random.uniform(1, 1.5)
        self.failures = min(self.failures + 1, 10)

    def _ask_soon(self, now: float) -> None:
        if self.record and self.asked_at is not None and not self.failures:
            self.due = min(self.due, max(now, self.asked_at + max(_MIN_GAP_SECONDS, self.record.nodes / 4)))


class SlurmSource(Source):
    name = "slurm"

    def __init__(self, node: str, *, sysfs: str = "/sys", squeue: str = "squeue") -> None:
        self._node, self._cgroups, self._squeue = node, Path(sysfs, "fs/cgroup"), squeue
        self._jobs: dict[str, _Tracked] = {}
        self._has_squeue = False
        self._sent: tuple[SlurmJob, ...] = ()

    def run(self, emit: Emit, stop: threading.Event) -> None:
        poll(self._publish, emit, stop)

    def _publish(self, emit: Emit) -> float:
        jobs, health = self.poll(time.monotonic)
        if jobs != self._sent:
            self._sent = jobs
            emit(SlurmJobsSeen(jobs))
        emit(health)
        return _PASS_SECONDS if health.expected else _ABSENT_SECONDS

    def poll(self, clock: Callable[[], float]) -> tuple[tuple[SlurmJob, ...], CollectorHealth]:
        now = clock()
        self._observe(now)
        # Jobs with no name yet come first.
        due = sorted((job.record is not None, job.due, key) for key, job in self._jobs.items() if job.due <= now)
        for _, _, cgroup_id in due[:_QUESTIONS_PER_PASS]:
            self._ask(cgroup_id, clock)
            if clock() - now > _PASS_SECONDS:  # the controller is slow, and our health report is due
                break
        jobs = tuple(
            SlurmJob(
                cgroup_id=cgroup_id,
                job_id=job.record.job_id if job.record else cgroup_id,
                account=job.record.account if job.record else "",
                terminating=job.frozen or (job.record is not None and job.record.terminating),
                owner=job.record.user if job.record else "",
                queue=job.record.partition if job.record else "",
            )
            for cgroup_id, job in self._jobs.items()
            if job.asked_at is not None
        )
        return jobs, self._health()

    def _observe(self, now: float) -> None:
        found = find_jobs(self._cgroups)
        for cgroup_id, local in found.items():
            job = self._jobs.setdefault(cgroup_id, _Tracked(due=now))
            if job.ended_at is not None:  # requeued, or a new step after a gap
                job.ended_at, job.due = None, now
            job.observe(local, now)
        for cgroup_id in self._jobs.keys() - found.keys():
            job = self._jobs[cgroup_id]
            if job.ended_at is None:
                job.ended_at = now
                job.observe(LocalJob(frozenset(), frozen=False), now)
            elif now - job.ended_at > _ENDED_SECONDS:
                del self._jobs[cgroup_id]

    def _ask(self, cgroup_id: str, clock: Callable[[], float]) -> None:
        job = self._jobs[cgroup_id]
        try:
            job.answered(ask(self._squeue, cgroup_id), clock())
        except SqueueError as error:
            job.failed(str(error), clock())
        if job.ended_at is not None:  # that was the last question: it tells a cancellation from a crash
            job.due = float("inf")

    def _health(self) -> CollectorHealth:
        self._has_squeue = self._has_squeue or shutil.which(self._squeue) is not None
        if not self._jobs and not self._has_squeue:
            return CollectorHealth(self.name, up=False, detail=f"no Slurm on {self._node}", expected=False)
        problem = next((job.problem for job in self._jobs.values() if job.problem and job.ended_at is None), "")
        return CollectorHealth(self.name, up=not problem, detail=problem)
