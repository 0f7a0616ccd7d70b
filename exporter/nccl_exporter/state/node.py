"""All that is known on this node. Events go in; each rank and log is filed under its job."""

from collections import deque
from collections.abc import Collection, Container, Iterable
from copy import copy
from dataclasses import dataclass, field
from operator import itemgetter

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.events.base import CollectorHealth, Dropped, Event, Instant, JobKey
from nccl_exporter.events.collectives import op_label
from nccl_exporter.events.files import FileId, LogClosed, LogRead, LogTotals
from nccl_exporter.events.gpus import GpuEvent
from nccl_exporter.events.hardware import PortsRead
from nccl_exporter.events.logs import CollectiveTimed, Progress
from nccl_exporter.events.ranks import LoaderSeen, Process, RankGone, RankSeen, StackTaken, UnnumberedSeen
from nccl_exporter.events.schedulers import Pod, PodsScanned, PodsSeen, SlurmJob, SlurmJobsSeen
from nccl_exporter.identity.environment import bad_settings
from nccl_exporter.identity.jobs import LogOrigin, is_own_run_id, job_key, job_of_rank, origin_of_log, rendezvous
from nccl_exporter.parsers.log_paths import POD_LOGS
from nccl_exporter.state.dating import Dated, date_events
from nccl_exporter.state.gpus import GpuState
from nccl_exporter.state.health import Health
from nccl_exporter.state.job import Job
from nccl_exporter.state.memory_budget import keep_within_budget
from nccl_exporter.state.pod_watch import PodWatch
from nccl_exporter.state.ports import PortState
from nccl_exporter.state.rank import Rank

# A log's job may be learnt some seconds after its first lines. This much is kept to be filed again.
_HELD_EVENTS = 512
_HELD_SECONDS = 300.0


@dataclass(slots=True)
class _Log:
    origin: LogOrigin
    file_id: FileId
    job: JobKey
    guessed: bool  # no process has vouched for `job` yet
    held: deque[Dated] = field(default_factory=lambda: deque(maxlen=_HELD_EVENTS))
    held_at: float = 0.0
    written_at: float = 0.0  # Unix time

    def hold(self, events: list[Dated], now: float) -> None:
        for dated in events:
            kind = type(dated[0])
            if kind is not CollectiveTimed:
                if kind is Progress and self.held and type(self.held[-1][0]) is Progress:
                    self.held.pop()
                self.held.append(dated)
                self.held_at = now


class NodeState:
    def __init__(
        self,
        node: str,
        now: Instant,
        *,
        collectors: Iterable[str] = (),
        retention: float = 900,
        trusted_folders: Container[str] = (POD_LOGS,),
    ) -> None:
        self._trusted_folders = trusted_folders
        self.node = node
        self.jobs: dict[JobKey, Job] = {}
        self.gpus = GpuState()
        self.ports = PortState(now)
        self.health = Health(collectors, now.mono)
        self.pods: dict[str, Pod] = {}
        self.slurm_jobs: dict[str, SlurmJob] = {}
        self._retention = retention
        self._pod_watch = PodWatch()
        self._ranks: dict[str, Rank] = {}
        self._unnumbered: tuple[Process, ...] = ()
        self._logs: dict[str, _Log] = {}
        self._writers: dict[FileId | str, Rank] | None = None  # by file and by pod
        self.placings = 0  # grows whenever a rank or a job may have come, or changed its name or number
        self.refusals: list[Dropped] = []

    def apply(self, event: Event, now: Instant) -> None:
        match event:
            case RankSeen():
                self._see_rank(event, now)
            case RankGone() if rank := self._ranks.get(event.key):
                rank.end(event)
                if rank.job is None:
                    del self._ranks[event.key]
            case StackTaken() if rank := self._ranks.get(event.key):
                rank.spied = event
            case LoaderSeen() if rank := self._ranks.get(event.key):
                rank.see_loader(event, now.mono)
            case UnnumberedSeen():
                self._unnumbered = event.processes
            case LogRead():
                self._read_log(event, event.at or now)
            case LogClosed():
                self._logs.pop(event.path, None)
            case LogTotals():
                self.health.logs = event
            case GpuEvent():
                self.gpus.apply(event, now)
            case PortsRead():
                self.ports.apply(event, now)
            case PodsSeen():
                self.pods = {pod.uid: pod for pod in event.pods}
                self._place_all(now)
            case PodsScanned():
                self._pod_watch.note(event, now.mono)
            case SlurmJobsSeen():
                self.slurm_jobs = {job.cgroup_id: job for job in event.jobs}
                self._place_all(now)
            case CollectorHealth():
                self.health.report(event, now)
            case Dropped():
                self.health.dropped[event.collector, event.reason] += event.count

    def owners_of(self, process: Process) -> tuple[Pod | None, SlurmJob | None]:
        """A Slurm job inside a pod is none of this node's own, whatever its number."""
        if process.pod_uid:
            return self.pods.get(process.pod_uid), None
        return None, self.slurm_jobs.get(process.slurm_id or "")

    def take_refusals(self) -> list[Dropped]:
        """What the state's own limits turned away since the last call."""
        refusals, self.refusals = self.refusals, []
        return refusals

    def expire(self, now: Instant) -> None:
        self._place_unnumbered(now)
        for job in list(self.jobs.values()):
            job.note_ranks_progress(now)
            if job.unnumbered or any(rank.ended is None for rank in job.members.values()):
                job.active_at, job.written_at = now.mono, now.wall
            elif now.mono - job.active_at > self._retention or job.is_empty:
                self._forget(job)
        self.refusals += keep_within_budget(self.jobs.values())
        held = 0
        for log in sorted((log for log in self._logs.values() if log.held), key=lambda log: len(log.held)):
            held += len(log.held)
            if held > limits.HELD_LOG_EVENTS or now.mono - log.held_at > _HELD_SECONDS:
                log.held.clear()

    def _place_unnumbered(self, now: Instant) -> None:
        for job in self.jobs.values():
            job.unnumbered = []
        for process in self._unnumbered:
            key = job_of_rank(process, process.env, rendezvous(process.env, None), *self.owners_of(process), self.node)
            if found := self._job(key, now):
                found.unnumbered.append(process)
                found.needs_proof = False

    def _forget(self, job: Job) -> None:
        del self.jobs[job.key]
        for key in job.members:
            del self._ranks[key]
        self._writers = None

    def _job(self, key: JobKey, now: Instant, needs_proof: bool = False, written_at: float | None = None) -> Job | None:
        """`written_at` is the Unix time of an old log that brings the job."""
        if key not in self.jobs:
            if len(self.jobs) >= limits.JOBS:
                # Finished jobs and pods that do not train give way, the oldest first, so that they hide no live job.
                idle = [job for job in self.jobs.values() if all(rank.ended for rank in job.members.values())]
                oldest = min(idle, key=lambda job: (job.is_training, job.written_at), default=None)
                reason = "old_job" if oldest else "too_many_jobs"
                self.refusals.append(Dropped("state", reason, detail=f"over {limits.JOBS} jobs"))
                if oldest is None or (oldest.is_training and oldest.written_at > (written_at or now.wall)):
                    return None
                self._forget(oldest)
            self.jobs[key] = Job(key, now.mono, written_at or now.wall)
            self.jobs[key].needs_proof = needs_proof
            self.placings += 1
        return self.jobs[key]

    def _see_rank(self, seen: RankSeen, now: Instant) -> None:
        rank = self._ranks.get(seen.process.key)
        if rank is None:
            rank = self._ranks[seen.process.key] = Rank(seen.process, now)
        batch = rank.last_record.timing_batch if rank.last_record else 0
        if seen.record and seen.record.groups_left_out and not (rank.last_record and rank.last_record.groups_left_out):
            detail = f"a rank has over {limits.GROUPS_PER_RANK} process groups"
            self.refusals.append(Dropped("probe", "too_many_groups", seen.record.groups_left_out, detail))
        if rank.see(seen):
            self._place(rank, now)
            self._refile_logs(now)
        elif rank.job is None:
            self._place(rank, now)  # The table of jobs may have room by now.
        rank.find_gpu(self.gpus.readings)
        # A rank that is seen both ways brings each batch twice.
        if rank.job and rank.record and rank.record.timing_batch != batch and rank in self.jobs[rank.job].ranks():
            job = self.jobs[rank.job]
            for timing in rank.record.timings:
                if timing.method == "watchdog_poll":  # Wire format 1 has it, but it is mostly time in the GPU's queue.
                    continue
                if not job.latency.observe(op_label(timing.op), timing.size_bytes, timing.seconds, timing.method):
                    self.refusals.append(Dropped("state", "job_too_large", detail="too many latency series"))

    def _place_all(self, now: Instant) -> None:
        for rank in list(self._ranks.values()):
            if rank.ended is None:
                self._place(rank, now)
        self._refile_logs(now)

    def _place(self, rank: Rank, now: Instant) -> None:
        if not rank.identify():
            return
        self._writers = None
        self.placings += 1
        key = self._name_job(rank)
        if key == rank.job:
            return
        job = self._job(key, now)
        if job is None:
            return
        if rank.job:
            self._leave(rank, self.jobs[rank.job], job)
            rank.renamed_at = now.mono
        if rank.job is None and (problems := bad_settings(rank.env)):
            self.refusals.append(Dropped("state", "bad_setting", detail=f"job {key.name}: {'; '.join(problems)}"))
        rank.job = key
        for earlier in job.admit(rank):
            del self._ranks[earlier.process.key]

    def _name_job(self, rank: Rank) -> JobKey:
        process, record = rank.process, rank.last_record
        if rank.is_on_ray:
            process = replace(process, ray=True)
        address = rendezvous(rank.env, record)
        pod, slurm = self.owners_of(process)
        key = job_of_rank(process, rank.env, address, pod, slurm, self.node)
        if key != rank.job and key in self.jobs and self._is_another_world(rank, self.jobs[key]):
            rank.world_suffix = f"/{address}"
        return job_key(key.namespace, key.name + rank.world_suffix)

    @staticmethod
    def _is_another_world(rank: Rank, job: Job) -> bool:
        """Two launches side by side on one host, or in one pod or allocation."""
        port, run_id = rank.env.get("MASTER_PORT"), rank.env.get("TORCHELASTIC_RUN_ID", "none")

        def is_restart_of(other: Rank) -> bool:
            """An elastic restart changes the port, and keeps its run id and its launcher."""
            has_its_launcher = rank.process.parent is not None and rank.process.parent == other.process.parent
            has_its_id = run_id != "none" and run_id == other.env.get("TORCHELASTIC_RUN_ID")
            return has_its_id and (is_own_run_id(run_id) or has_its_launcher)

        return port is not None and any(
            other.ended is None and other.env.get("MASTER_PORT", port) != port and not is_restart_of(other)
            for other in job.members.values()
        )

    def _leave(self, rank: Rank, old: Job, new: Job) -> None:
        """The rank's job has turned out to have another name. What its logs said goes with it."""
        del old.members[rank.process.key]
        if not old.members:
            del self.jobs[old.key]
            if not new.log_events:
                new.log, new.log_changes, new.training = old.log, old.log_changes, old.training
                new.transports, new.log_events = old.transports, old.log_events
            for log in self._logs.values():
                if log.job == old.key:
                    log.job = new.key

    def _writer(self, origin: LogOrigin, file_id: FileId) -> Rank | None:
        """The newest rank that writes to a log. A pod's log belongs to its ranks, unless Slurm runs them in it."""
        if self._writers is None:
            self._writers = {
                claim: rank
                for rank in sorted(self._ranks.values(), key=lambda rank: rank.started)
                if rank.job
                for claim in (*rank.process.logs, None if rank.is_under_slurm else rank.process.pod_uid)
                if claim
            }
        return self._writers.get(origin.pod.uid if origin.pod else file_id)

    def _job_by_path(self, origin: LogOrigin) -> JobKey:
        if origin.pod is None:
            return job_key("", origin.name)
        pod = self.pods.get(origin.pod.uid, origin.pod)
        return job_key(pod.namespace, pod.workload or pod.name)

    def _refile_logs(self, now: Instant) -> None:
        for path, log in self._logs.items():
            if log.guessed and log.held:
                self._refile(path, log, now)

    def _refile(self, path: str, log: _Log, now: Instant) -> None:
        writer = self._writer(log.origin, log.file_id)
        key = writer.job if writer and writer.job else self._job_by_path(log.origin) if log.guessed else log.job
        old, log.job = log.job, key
        if key != old and log.guessed:
            self._file_events(path, log, log.held, now, live=False)
            if not writer and old in self.jobs and key in self.jobs:
                self.jobs[key].provenance = copy(self.jobs[old].provenance)
            abandoned = self.jobs.get(old)
            if abandoned and not abandoned.members and all(other.job != old for other in self._logs.values()):
                del self.jobs[old]
        if writer:
            log.guessed = False
            log.held.clear()

    def _read_log(self, read: LogRead, now: Instant) -> None:
        log = self._logs.get(read.path)
        if log is None:
            origin = origin_of_log(read.path, self._trusted_folders)
            log = self._logs[read.path] = _Log(origin, read.file_id, self._job_by_path(origin), guessed=True)
        log.file_id, log.written_at = read.file_id, read.replayed_until or now.wall
        self._refile(read.path, log, now)
        if log.job in self.jobs and read.replayed_until is None:
            self.jobs[log.job].active_at, self.jobs[log.job].written_at = now.mono, now.wall
        dated = date_events(read, log.origin.local_rank, now)
        if log.guessed:
            log.hold(dated, now.mono)
        self._file_events(read.path, log, dated, now, live=read.replayed_until is None)

    def _file_events(self, path: str, log: _Log, events: Collection[Dated], now: Instant, live: bool) -> None:
        job = self._job(log.job, now, log.origin.pod is not None, log.written_at) if events else None
        if job is None:
            return
        job.active_at, job.written_at = now.mono, max(job.written_at, log.written_at)
        pod = log.origin.pod and self.pods.get(log.origin.pod.uid, log.origin.pod)
        cannot_be_own = live and pod is not None and self._pod_watch.has_no_rank(pod, now.mono)
        job.provenance.note(map(itemgetter(0), events), is_new=live, cannot_be_own=cannot_be_own)
        job.log_pod = log.origin.pod or job.log_pod
        if refused := job.add_log_events(events, path, now, live):
            self.refusals.append(Dropped("state", "job_too_large", refused, f"{path} names too many ranks or groups"))
