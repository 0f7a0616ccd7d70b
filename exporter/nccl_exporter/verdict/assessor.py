"""Judges every job in the state and gives the snapshot that outputs read."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from nccl_exporter.events.base import Dropped, Instant, JobKey
from nccl_exporter.events.gpus import GpuReading
from nccl_exporter.events.ranks import RankState, StackRequest
from nccl_exporter.identity import environment
from nccl_exporter.state.job import Job
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.state.node import NodeState
from nccl_exporter.state.rank import Rank, own_gpu
from nccl_exporter.text import printable
from nccl_exporter.verdict import postmortem
from nccl_exporter.verdict.host import user_frame
from nccl_exporter.verdict.incidents import Incident, Incidents
from nccl_exporter.verdict.rank_state import HALTED, Alibi, Situation, current_stack, decide
from nccl_exporter.verdict.snapshot import JobView, LoggedSeqNums, LogView, RankView, Snapshot
from nccl_exporter.verdict.stall import judge_stall
from nccl_exporter.verdict.threshold import StallPolicy, threshold

# Evidence is gathered this long before the threshold, so that it is there in time.
_SIGNS_LEAD = 8.0
_STACK_LEAD = 3.0
# A busy rank's line changes all the time, and each change is a new series.
_FRAME_KEPT = 60.0
_INFRASTRUCTURE_XID_WINDOW = 120.0


@dataclass(slots=True)
class _RankMemory:
    alibi: Alibi = field(default_factory=Alibi)
    state: RankState = RankState.STARTING
    frame: str = ""
    frame_at: float = 0.0


@dataclass(slots=True)
class _JobMemory:
    ranks: dict[str, _RankMemory] = field(default_factory=dict)
    log: LogView = field(default_factory=LogView)
    log_changes: int = 0


class Assessor:
    def __init__(self, state: NodeState, policy: StallPolicy, *, native_stacks: bool = False) -> None:
        self._state = state
        self._policy = policy
        self._native_stacks = native_stacks
        self._memory: dict[JobKey, _JobMemory] = {}
        self._incidents = Incidents()
        self._quiet: set[str] = set()
        self._requests: list[StackRequest] = []

    def assess(self, now: Instant) -> tuple[Snapshot, list[Incident]]:
        """Returns the snapshot, and the incidents that opened or closed since the last call."""
        self._state.expire(now)
        self._quiet, self._requests = set(), []
        self._memory = {key: self._memory.get(key) or _JobMemory() for key in self._state.jobs}
        jobs = tuple(self._job_views(now))
        incidents = self._incidents.update(jobs, now)
        snapshot = Snapshot(
            node=self._state.node,
            at=now,
            jobs=jobs,
            gpus=self._state.gpus.view(),
            health=self._state.health.view(now.mono),
            stalled_gpu_seconds=dict(self._incidents.gpu_seconds),
            quiet_ranks=frozenset(self._quiet),
            stack_requests=tuple(self._requests),
        )
        return snapshot, incidents

    def _job_views(self, now: Instant) -> Iterator[JobView]:
        for _, job in sorted(self._state.jobs.items()):
            try:
                if job.is_training:
                    yield self._job_view(job, now)
            except Exception as error:
                # What one job wrote must not cost the others their monitor.
                self._state.refusals.append(Dropped("state", "internal_error", detail=f"{job.key.name}: {error!r}"))

    def _job_view(self, job: Job, now: Instant) -> JobView:
        memory = self._memory[job.key]
        if memory.log_changes != job.log_changes:
            memory.log, memory.log_changes = _log_view(job.log), job.log_changes
        ranks = job.ranks()
        memory.ranks = {rank.process.key: memory.ranks.get(rank.process.key) or _RankMemory() for rank in ranks}
        uids = {rank.process.pod_uid for rank in ranks} | {job.log_pod and job.log_pod.uid}
        pods = [self._state.pods[uid] for uid in uids if uid and uid in self._state.pods]
        override = max((pod.stall_after or 0 for pod in pods), default=0) or max(
            (environment.stall_after(rank.env) or 0 for rank in ranks), default=0
        )
        limit = threshold(self._policy, override, ranks, job.training.gaps) if ranks else self._policy.after
        # While a rank is blocked, steps in the log are one rank's own affair, such as an evaluation.
        stepped = None if any(rank.blocked for rank in ranks) else job.training.moved_at
        moved = [rank.record.progress or 0 for rank in ranks if rank.record]
        all_moved = min(moved) if len(moved) > 1 else None
        situations = [self._situation(job, rank, stepped, all_moved, limit, now) for rank in ranks]
        views = [
            self._rank_view(rank, at, memory.ranks[rank.process.key], now)
            for rank, at in zip(ranks, situations, strict=True)
        ]
        views = _clear_later_exits(views)
        stall = judge_stall(views, max((rank.world_size for rank in ranks), default=0))
        for rank in ranks:
            self._ask_for_stack(rank, now.mono, stalled=stall is not None)
        return JobView(
            key=job.key,
            ranks=tuple(views),
            world_size=max(ranks, key=lambda rank: rank.started).world_size if ranks else memory.log.world_size,
            restarts=job.restarts,
            threshold=limit,
            paging=all(pod.paging for pod in pods) and all(environment.wants_paging(rank.env) for rank in ranks),
            stall=stall,
            log=memory.log,
            log_pod=job.log_pod.name if job.log_pod else "",
            training=job.training.view,
            transports=tuple(sorted(job.transports)),
            durations=dict(job.latency.histograms),
            bus_bandwidth=dict(job.latency.bus_bandwidth),
        )

    def _situation(
        self, job: Job, rank: Rank, stepped: float | None, all_moved: float | None, limit: float, now: Instant
    ) -> Situation:
        process = rank.process
        age = now.mono - rank.started.mono
        if stepped is not None and stepped < rank.started.mono:
            stepped = None  # an earlier run's
        progress = rank.record.progress if rank.record else stepped
        if rank.record and progress is not None and stepped is not None:
            progress = max(progress, stepped)
        pod = self._state.pods.get(process.pod_uid or "")
        slurm = self._state.slurm_jobs.get(process.slurm_id or "")
        logs = self._state.health.collector("logs", now.mono)
        return Situation(
            now=now.mono,
            age=age,
            progress=progress,
            all_moved=all_moved,
            threshold=limit,
            gpu=self._gpu(rank),
            terminating=bool(
                (pod and pod.deleting)
                or (slurm and slurm.terminating)
                # A job that is told to stop and goes on for minutes was not stopping.
                or (process.started < (job.log.terminated_at or 0) > now.wall - (now.mono - (progress or 0)) - 300)
            ),
            logs_work=logs is not None and logs.up,
        )

    def _gpu(self, rank: Rank) -> GpuReading | None:
        readings = self._state.gpus.readings
        is_listed = any(rank.process.pid in gpu.pids for gpu in readings)
        is_lost = any(gpu.lost and gpu.uuid == rank.gpu_uuid for gpu in readings)
        if not is_lost:
            rank.gpu_uuid = own_gpu(rank, readings) or ("" if is_listed else rank.gpu_uuid)
        return next((gpu for gpu in readings if gpu.uuid and gpu.uuid == rank.gpu_uuid), None)

    def _rank_view(self, rank: Rank, at: Situation, memory: _RankMemory, now: Instant) -> RankView:
        state = decide(rank, at)
        if rank.ended and memory.state is RankState.TERMINATING:
            state = RankState.TERMINATING
        has_alibi = memory.alibi.holds(rank, state, at)
        quiet_for = at.now - at.progress if at.progress is not None and not rank.ended else 0.0
        if quiet_for > max(at.threshold - _SIGNS_LEAD, at.threshold / 5):
            self._quiet.add(rank.process.key)
        rank.stack_is_due = quiet_for > max(at.threshold - _STACK_LEAD, at.threshold / 2)
        stack = current_stack(rank, at.now) if quiet_for > at.threshold else None
        if state != memory.state or not memory.frame or at.now - memory.frame_at > _FRAME_KEPT:
            memory.frame, memory.frame_at = user_frame(stack.frames) if stack else "", at.now
        memory.state = state
        record = rank.record
        pod = self._state.pods.get(rank.process.pod_uid or "")
        return RankView(
            rank=rank.number,
            state=state,
            basis="probe" if rank.has_seqnums else "passive",
            halted=state in HALTED and not has_alibi,
            started=rank.started.wall_as_of(now),
            pid=rank.process.pid,
            local_rank=environment.local_rank(rank.env),
            pod=pod.name if pod else "",
            gpu_uuid=printable(rank.gpu_uuid),
            backend=rank.backend,
            last_progress=None if at.progress is None else round(now.wall - (now.mono - at.progress), 2),
            ended=rank.ended.wall_as_of(now) if rank.ended else None,
            exit_code=rank.exit_code,
            communication_seconds=record.communication_seconds if record else None,
            groups=record.groups if record and rank.has_seqnums else (),
            pending=record.pending if record and state is RankState.WAITING else (),
            fault="infrastructure" if state in HALTED and self._hardware_at_fault(rank, at, now) else "job",
            frame=memory.frame,
            frames=stack.frames if stack else (),
            native_frames=rank.spied.native if stack and rank.spied else (),
            notes=tuple(map(printable, rank.notes)),
        )

    def _hardware_at_fault(self, rank: Rank, at: Situation, now: Instant) -> bool:
        since = now.wall - (now.mono - (at.progress or now.mono)) - _INFRASTRUCTURE_XID_WINDOW
        return (
            (rank.run_state == "D" and not rank.ended and not rank.signs.working(at.now))
            or (at.gpu is not None and at.gpu.lost)
            or any(
                xid.uuid == rank.gpu_uuid != "" and xid.severity == "critical" and (xid.tally.last_time or 0) > since
                for xid in self._state.gpus.view().xids
            )
        )

    def _ask_for_stack(self, rank: Rank, now: float, stalled: bool) -> None:
        """A probe that can run reports its own stack. py-spy is for the others, and for native frames."""
        if rank.process.pid is None or not rank.stack_is_due:
            return
        if rank.probe_is_fresh(now) and not (self._native_stacks and stalled):
            return
        spied = rank.spied
        lacks_native = self._native_stacks and stalled and spied is not None and not spied.native
        # A thread that stays in one call has the same stack as before.
        keeps_for = 60 if rank.signs.parked_since is not None and not lacks_native else 10
        if spied is None or now - spied.at > keeps_for or current_stack(rank, now) is None:
            self._requests.append(StackRequest(rank.process.key, rank.process.pid, stalled))


def _clear_later_exits(ranks: list[RankView]) -> list[RankView]:
    """One exit brings others. Only the first can be a suspect, and of two at once neither."""
    exits = sorted(rank.ended for rank in ranks if rank.ended is not None)
    first = exits[0] if len(exits) == 1 or (exits and exits[0] < exits[1]) else None
    return [replace(rank, halted=False) if rank.ended not in (None, first) else rank for rank in ranks]


def _log_view(log: JobLog) -> LogView:
    verdict = postmortem.judge(log, whole_job=False)
    return LogView(
        ranks=frozenset(log.ranks()),
        world_size=log.world_size,
        timeouts=dict(log.timeout_counts()),
        seqnums=tuple(
            LoggedSeqNums(numbers.rank, numbers.group or "", numbers.last_enqueued, numbers.last_completed)
            for numbers in log.seqnums()
            if numbers.rank is not None
        ),
        exit_codes=dict(log.exit_codes()),
        last_timeout_at=log.last_timeout_at,
        cause=verdict.cause.value if verdict.failed else None,
        failed_at=log.last_failure_at,
        suspects=verdict.suspect_ranks,
    )
