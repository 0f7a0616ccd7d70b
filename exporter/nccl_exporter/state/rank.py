"""One incarnation of a rank: a process, and all that has been seen of it."""

from collections import deque
from collections.abc import Mapping, Sequence

from nccl_exporter import limits
from nccl_exporter.events.base import Instant, JobKey
from nccl_exporter.events.gpus import GpuReading
from nccl_exporter.events.probe import ProbeRecord, RecorderTrouble
from nccl_exporter.events.ranks import LoaderSeen, Process, Proof, RankGone, RankSeen, StackTaken
from nccl_exporter.identity import environment
from nccl_exporter.parsers.frames import user_frame
from nccl_exporter.state.signs import Signs

# A probe writes every second. Silence for this long means that the GIL is held or the process is stopped.
PROBE_SILENCE = 4.0
_CLOCK_DOUBT = 1.0
_ENDED_BY_RAY = 1  # Ray ends every worker with this code, whether its job finished or failed.


class Rank:
    def __init__(self, process: Process, now: Instant) -> None:
        self.process = process
        self.started = Instant(now.mono - (now.wall - process.started), process.started)
        self.record: ProbeRecord | None = None  # None while there is no working probe
        self.last_record: ProbeRecord | None = None  # for identity, which outlives the probe
        self.env: Mapping[str, str] = process.env
        self.job: JobKey | None = None
        self.found_at = now.mono
        self.renamed_at: float | None = None  # when its job last turned out to have another name
        self.world_suffix = ""
        self.number = self.world_size = 0
        self.seen_at = 0.0
        self.run_state = ""
        self.run_state_since = 0.0
        self.ended: Instant | None = None
        self.exit_code: int | None = None
        self.signs = Signs()
        self.spied: StackTaken | None = None
        self.loader: LoaderSeen | None = None
        self.loader_at = 0.0
        self.worker_lines: deque[str] = deque(maxlen=5)  # of the last looks at its DataLoader's workers
        self.gpu_uuid = ""  # kept, since a lost GPU lists no processes
        self._gpu_found_by: tuple[object, object] = None, None

    def see(self, seen: RankSeen) -> bool:
        """Returns whether its identity may have changed."""
        before = self._identity()
        self.process, self.seen_at = seen.process, seen.at
        if seen.run_state != self.run_state:
            self.run_state, self.run_state_since = seen.run_state, seen.at
        self.take_record(seen.record)
        if seen.activity:
            self.signs.add_activity(seen.at, seen.activity)
        if self.record and self.record.work and self.probe_is_fresh(seen.at):
            self.signs.add_work(self.record.written, self.record.work, by_probe=True)
        elif seen.activity:
            self.signs.add_work(seen.at, seen.activity.work, by_probe=False)
        return self.job is None or before != self._identity()

    def end(self, gone: RankGone) -> None:
        self.take_record(gone.record)
        self.ended = gone.at
        self.exit_code = None if self.is_on_ray and gone.exit_code == _ENDED_BY_RAY else gone.exit_code

    def take_record(self, record: ProbeRecord | None) -> None:
        if record and self.record and record.progress != self.record.progress:
            self.progressed()
        self.record = record if record and not record.off else None
        self.last_record = record or self.last_record

    def see_loader(self, seen: LoaderSeen, now: float) -> None:
        self.loader, self.loader_at = seen, now
        if seen.frames:
            self.worker_lines.append(user_frame(seen.frames))

    def progressed(self) -> None:
        if not self.signs.is_blank:
            self.signs = Signs()
        self.spied = self.loader = None

    def _identity(self) -> tuple[object, ...]:
        record = self.last_record
        return (self.process, record and (record.rank, record.world_size, record.env, record.rendezvous))

    def identify(self) -> bool:
        """Work out its rank, if anything tells it. The probe sees variables that were set after the start."""
        record = self.last_record
        self.env = {**self.process.env, **record.env} if record else self.process.env
        place = (record.rank, record.world_size) if record else environment.rank_and_world(self.env)
        if place:
            self.number, self.world_size = place
        return place is not None

    def find_gpu(self, readings: Sequence[GpuReading]) -> None:
        """A rank may hold a context on every GPU, and then its own is where it has by far the most memory."""
        by_probe = self.last_record and self.last_record.gpu_uuid
        if readings is self._gpu_found_by[0] and by_probe == self._gpu_found_by[1]:
            return
        self._gpu_found_by = readings, by_probe
        if any(gpu.lost and gpu.uuid == self.gpu_uuid for gpu in readings):
            return
        pid = self.process.pid or 0
        used = sorted(
            ((gpu.process_memory_bytes.get(pid, 0), gpu.uuid) for gpu in readings if pid in gpu.pids), reverse=True
        )
        if len(used) > 1:
            self.gpu_uuid = used[0][1] if used[0][0] > 2 * used[1][0] else by_probe or ""
        else:
            self.gpu_uuid = by_probe or (used[0][1] if used else self.gpu_uuid)

    def probe_is_fresh(self, now: float) -> bool:
        return self.record is not None and now - self.record.written < PROBE_SILENCE

    @property
    def rejoined(self) -> float | None:
        """Where its process has had another default group: a time before any rank's progress in the present one."""
        record = self.last_record
        return record.joined - _CLOCK_DOUBT if record and record.has_rejoined and record.joined else None

    @property
    def has_never_joined(self) -> bool:
        return self.process.proof is Proof.LAUNCHED and self.last_record is None and not self.ended

    @property
    def is_on_ray(self) -> bool:
        return self.process.ray or bool(self.last_record and self.last_record.ray)

    @property
    def is_under_slurm(self) -> bool:
        return bool(self.process.slurm_id or self.env.get("SLURM_JOB_ID"))

    @property
    def has_seqnums(self) -> bool:
        return self.record is not None and self.record.limit is None

    @property
    def blocked(self) -> bool:
        """Whether the probe's last word is that the rank had been in communication for some seconds."""
        record = self.record
        return record is not None and bool(record.pending or (record.stack and record.stack.blocked))

    @property
    def backend(self) -> str:
        return self.last_record.backend if self.last_record else self.process.backend

    @property
    def recorder_trouble(self) -> RecorderTrouble | None:
        """Why its probe cannot read a recorder."""
        record = self.last_record
        if record is None or not (record.off or record.trouble or record.limit):
            return None
        if record.off:
            return RecorderTrouble.PROBE_FAILED
        return next((each for each in RecorderTrouble if each == record.trouble), RecorderTrouble.OTHER)

    @property
    def notes(self) -> list[str]:
        """Why its probe gives less than it might."""
        record = self.last_record
        if record is None or record.off:
            return [record.off] if record and record.off else []
        cut = (
            f"only the {limits.GROUPS_PER_RANK} process groups used last are reported" if record.groups_left_out else ""
        )
        return [note for note in (record.limit, cut, *record.notes) if note]
