"""Reads every job in the state and gives the snapshot that outputs read. It changes nothing in the state."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nccl_exporter.blame import JobEvidence, judge
from nccl_exporter.events.base import Dropped, Instant, JobKey
from nccl_exporter.events.gpus import GpuReading
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.ranks import Process, StackRequest
from nccl_exporter.identity import environment
from nccl_exporter.live.blindness import blindness
from nccl_exporter.live.communication import Interruptions
from nccl_exporter.live.incidents import Incident, Incidents
from nccl_exporter.live.ledger import Ledger
from nccl_exporter.live.log_watch import LogWatch
from nccl_exporter.live.port_users import PortUsers
from nccl_exporter.live.rank_state import Situation
from nccl_exporter.live.rank_watch import RankWatch
from nccl_exporter.live.series_budget import within_series_budget
from nccl_exporter.live.snapshot import JobView, LogView, Snapshot
from nccl_exporter.live.threshold import StallPolicy, threshold
from nccl_exporter.pace import Pace, explain
from nccl_exporter.state.job import Job
from nccl_exporter.state.node import NodeState
from nccl_exporter.state.rank import Rank

# The last moments of a step can linger in NVML's average.
_GPU_SETTLES = 3.0


class Assessment(NamedTuple):
    snapshot: Snapshot
    incidents: list[Incident]  # that opened or closed since the last one
    errors: list[Dropped]


class Assessor:
    def __init__(self, state: NodeState, policy: StallPolicy, *, native_stacks: bool = False) -> None:
        self._state = state
        self._policy = policy
        self._native_stacks = native_stacks
        self._watches: dict[JobKey, _JobWatch] = {}
        self._incidents = Incidents()
        self._port_users = PortUsers(state)
        self._abridged: set[JobKey] = set()

    def assess(self, now: Instant) -> Assessment:
        state = self._state
        self._watches = {key: self._watches.get(key) or _JobWatch(state, self._policy) for key in state.jobs}
        jobs, errors = [], []
        self._port_users.update(now)
        of_gpus = tuple(state.gpus.breakdowns())
        quiet: dict[str, int | None] = {}
        requests: list[StackRequest | None] = []
        for key, job in sorted(state.jobs.items()):
            if not job.is_training:
                continue
            of_ports, watched_since = self._port_users.of_job(key)
            try:
                jobs.append(view := self._watches[key].view(job, of_ports + of_gpus, watched_since, now))
            except Exception as error:
                # What one job wrote must not cost the others their monitor.
                errors.append(Dropped("state", "internal_error", detail=f"{key.name}: {error!r}"))
                continue
            for process, watch in self._watches[key].ranks.items():
                if watch.is_quiet:
                    quiet[process] = watch.thread
                requests.append(watch.loader_request(now.mono))
                requests.append(watch.stack_request(now.mono, stalled=view.is_stalled, native=self._native_stacks))
        incidents = self._incidents.update(jobs, now)
        exported = within_series_budget(jobs)
        abridged = {job.key for job in exported if job.is_abridged}
        for key in abridged - self._abridged:
            errors.append(Dropped("state", "series_budget", detail=f"the optional series of job {key.name}"))
        self._abridged = abridged
        snapshot = Snapshot(
            node=state.node,
            at=now,
            jobs=exported,
            gpus=state.gpus.view(),
            ports=state.ports.readings,
            health=state.health.view(now.mono),
            stalled_gpu_seconds=dict(self._incidents.gpu_seconds),
            quiet_ranks=quiet,
            stack_requests=tuple(filter(None, requests)),
        )
        return Assessment(snapshot, incidents, errors)


class _JobWatch:
    def __init__(self, state: NodeState, policy: StallPolicy) -> None:
        self._state, self._policy = state, policy
        self.ranks: dict[str, RankWatch] = {}
        self._log = LogWatch(state.node)
        self._interruptions = Interruptions()
        self._ledger = Ledger()
        self._explained: tuple[object, Pace] | None = None

    def view(self, job: Job, breakdowns: tuple[Breakdown, ...], watched_since: float, now: Instant) -> JobView:
        state, ranks = self._state, job.ranks()
        log = self._log.view(job, now.mono)
        self.ranks = {
            rank.process.key: self.ranks.get(rank.process.key) or RankWatch(state, rank, learns=self._policy.learns)
            for rank in ranks
        }
        uids = {rank.process.pod_uid for rank in ranks} | {job.log_pod and job.log_pod.uid}
        uids |= {process.pod_uid for process in job.unnumbered}
        pods = [state.pods[uid] for uid in uids if uid and uid in state.pods]
        override = max((pod.stall_after or 0 for pod in pods), default=0) or max(
            (environment.stall_after(rank.env) or 0 for rank in ranks), default=0
        )
        limit = threshold(self._policy, override, ranks, job.training.gaps) if ranks else self._policy.after
        # While a rank is blocked, steps in the log are one rank's own affair, such as an evaluation.
        stepped = None if any(rank.blocked for rank in ranks) else job.training.moved_at
        moved = [rank.record.progress or 0 for rank in ranks if rank.record]
        all_moved = min(moved) if len(moved) > 1 else None
        seen = tuple(
            watch.evidence(
                self._situation(job, rank, stepped, all_moved, limit, now), now, _logged_code(log, rank, now)
            )
            for rank, watch in zip(ranks, self.ranks.values(), strict=True)
        )
        world_size = max(ranks, key=lambda rank: rank.started).world_size if ranks else log.world_size
        members: list[Rank | Process] = [*ranks, *job.unnumbered]
        stacks = state.health.collector("stacks", now.mono)
        why_blind = blindness(job, ranks, now.mono, has_stacks=stacks is not None and stacks.up)
        slurm_jobs = (state.owners_of(process)[1] for process in (*(rank.process for rank in ranks), *job.unnumbered))
        submitted = (each for each in (*pods, *slurm_jobs) if each and (each.owner or each.queue))
        owner, queue = min(((each.owner, each.queue) for each in submitted), default=("", ""))
        moved_at = job.training.moved_at
        evidence = JobEvidence(
            ranks=seen,
            world_size=world_size or 0,
            mixes_worlds=job.mixes_worlds(),
            group_sizes={group.name: group.size for rank in seen for group in rank.groups},
            breakdowns={state.node: breakdowns} if breakdowns else {},
            watched_since={state.node: watched_since},
            failures=(log.failure,) if log.failure else (),
            stepped_at={} if moved_at is None else {state.node: max(round(now.wall - now.mono + moved_at, 2), 0)},
            is_blind=why_blind is not None,
        )
        view = JobView(
            key=job.key,
            slurm_id=next(filter(None, (each.env.get("SLURM_JOB_ID") for each in members)), ""),
            evidence=evidence,
            verdict=judge(evidence),
            pace=self._pace_of(evidence),
            restarts=job.restarts,
            threshold=limit,
            paging=all(pod.paging for pod in pods) and all(environment.wants_paging(each.env) for each in members),
            bad_settings=tuple(sorted({text for each in members for text in environment.bad_settings(each.env)})),
            was_interrupted=self._interruptions.is_recent(max(moved, default=0) or None, now.mono),
            owner=owner,
            queue=queue,
            log=log,
            blindness=why_blind,
            only_quotes=not job.members and job.provenance.only_quotes,
            only_replays=not job.members and job.provenance.only_replays,
            log_pod=job.log_pod.name if job.log_pod else "",
            training=job.training.view,
            transports=tuple(sorted(job.transports)),
            durations=dict(job.latency.histograms),
            bus_bandwidth=dict(job.latency.bus_bandwidth),
        )
        scheduled = (rank.process for rank in ranks if rank.process.pod_uid or rank.process.slurm_id)
        lacks_owner = any(state.owners_of(process) == (None, None) for process in scheduled)
        return replace(view, claims=self._ledger.update(job, ranks, view, lacks_owner, now))

    def _pace_of(self, evidence: JobEvidence) -> Pace:
        """It is worked out again only when a rank's measurements have changed."""
        basis = evidence.mixes_worlds, [(rank.pace, rank.exit is None) for rank in evidence.ranks]
        if self._explained is None or self._explained[0] != basis:
            self._explained = basis, explain(evidence)
        return self._explained[1]

    def _situation(
        self, job: Job, rank: Rank, stepped: float | None, all_moved: float | None, limit: float, now: Instant
    ) -> Situation:
        process, state = rank.process, self._state
        if stepped is not None and stepped < rank.started.mono:
            stepped = None  # an earlier run's
        progress = rank.record.progress if rank.record else stepped
        if rank.record and progress is not None and stepped is not None:
            progress = max(progress, stepped)
        pod, slurm = state.owners_of(process)
        logs = state.health.collector("logs", now.mono)
        gpu = next((gpu for gpu in state.gpus.readings if gpu.uuid and gpu.uuid == rank.gpu_uuid), None)
        is_read_since = progress is not None and state.gpus.read_at >= progress + _GPU_SETTLES
        return Situation(
            now=now.mono,
            age=now.mono - (rank.rejoined or rank.started.mono),
            progress=progress,
            all_moved=all_moved,
            threshold=limit,
            gpu=gpu,
            own_utilization=_own_utilization(rank, gpu, job.ranks()) if gpu and is_read_since else 0,
            terminating=bool(
                (pod and pod.deleting)
                or (slurm and slurm.terminating)
                # A job that is told to stop and goes on for minutes was not stopping.
                or (process.started < (job.log.terminated_at or 0) > now.wall - (now.mono - (progress or 0)) - 300)
            ),
            logs_work=logs is not None and logs.up,
        )


def _own_utilization(rank: Rank, gpu: GpuReading, peers: Sequence[Rank]) -> float:
    """That of the GPU, or 0 if another process may be what keeps it busy. A peer may hold an idle context there."""
    visitors = {peer.process.pid for peer in peers if peer.gpu_uuid not in ("", gpu.uuid)}
    is_shared = any(peer is not rank and peer.gpu_uuid == gpu.uuid for peer in peers)
    return 0 if is_shared or set(gpu.pids) - {rank.process.pid, *visitors} else gpu.utilization or 0


def _logged_code(log: LogView, rank: Rank, now: Instant) -> int | None:
    """The rank's exit code by the logs, unless it was alive after that, so that the code is an earlier attempt's."""
    record = rank.last_record
    alive_at = max(rank.started.wall, now.wall - (now.mono - record.written) if record else 0)
    is_earlier = log.failed_at is not None and log.failed_at < alive_at - 1  # Logs give whole seconds.
    return None if is_earlier else log.exit_codes.get(rank.number)
