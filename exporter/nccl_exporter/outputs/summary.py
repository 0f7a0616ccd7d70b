"""A snapshot in words: what `/status` serves, and what the landing page and `status` both show."""

from msgspec import Struct

from nccl_exporter import __version__
from nccl_exporter.events.probe import RecorderTrouble
from nccl_exporter.events.ranks import Basis, RankState
from nccl_exporter.live.snapshot import Blindness, JobView, Snapshot, StallCause
from nccl_exporter.outputs.stall_words import describe_suspects, describe_wait
from nccl_exporter.text import printable, rank_ranges

RANK_COLUMNS = ("rank", "state", "basis", "pid", "completed (group: number)", "last progress", "where")
_PROBE = "launch it with `nccl-exporter run --`"
REMEDIES = {
    Blindness.NO_RANKS: "its log shows steps, but none of its ranks is in sight; run the daemon on the job's own nodes",
    Blindness.NO_RANK_NUMBERS: f"nothing tells which rank each of its processes is; {_PROBE}",
    Blindness.NO_LOG: f"it has no probe, and its output leads to no file on its node; {_PROBE}",
    Blindness.NO_STEPS: f"it has no probe, and no step has shown in its log; {_PROBE}, or set --logs.step-pattern",
    Blindness.NO_STACKS: f"it has no probe, and py-spy cannot read it; {_PROBE}, or mend the stacks collector",
}
# Each follows "the probe cannot read the recorder of PyTorch X, because". The alert and the dashboard use them too.
RECORDER_TROUBLES = {
    RecorderTrouble.NO_RECORDER: "a backend in use has no recorder",
    RecorderTrouble.OLD_PYTORCH: "this PyTorch is too old to have one",
    RecorderTrouble.UNSAFE: "reading it is unsafe on ROCm, and under TORCH_NCCL_BLOCKING_WAIT",
    RecorderTrouble.RECORDER_OFF: "it stays empty while the job makes calls",
    RecorderTrouble.UNKNOWN_SHAPE: "it reads in a shape that this release does not know",
    RecorderTrouble.PROBE_FAILED: "the probe met errors and switched itself off",
    RecorderTrouble.OTHER: "the probe is of another release, and reports a limit",
}


class RankSummary(Struct):
    rank: int
    state: str
    basis: str
    pid: int | None
    last_completed: dict[str, int]
    seconds_since_progress: float | None
    waiting_in: str | None
    frame: str | None
    suspect: bool

    def cells(self) -> tuple[str, ...]:
        return (
            str(self.rank),
            self.state + (" (suspect)" if self.suspect else ""),
            self.basis,
            "" if self.pid is None else str(self.pid),
            ", ".join(f"{group}: {number}" for group, number in self.last_completed.items()),
            "" if self.seconds_since_progress is None else f"{self.seconds_since_progress:.0f} s ago",
            self.waiting_in or self.frame or "",
        )


class JobSummary(Struct):
    training_namespace: str
    training_job: str
    world_size: int | None
    step: int | None
    verdict: str
    stalled: bool
    suspect_ranks: tuple[int, ...]
    ranks: list[RankSummary]
    partial: list[str]
    cannot_page: str | None = None  # why not, and what to do
    unreadable_recorders: list[str] = []  # each gives the version of PyTorch and the reason

    @property
    def title(self) -> str:
        return "/".join(filter(None, (self.training_namespace, self.training_job)))


class CollectorSummary(Struct):
    name: str
    up: bool
    expected: bool
    detail: str


class NodeSummary(Struct):
    schema_version: int
    version: str
    node: str
    jobs: list[JobSummary]
    collectors: list[CollectorSummary]

    def blind_spots(self) -> list[str]:
        return [f"the {c.name} collector is down: {c.detail}" for c in self.collectors if c.expected and not c.up]


def summarise(snapshot: Snapshot) -> NodeSummary:
    collectors = [
        CollectorSummary(c.name, c.up, c.expected, printable(c.detail, 400)) for c in snapshot.health.collectors
    ]
    return NodeSummary(
        1, __version__, snapshot.node, [_job(job, snapshot.at.wall) for job in snapshot.jobs], collectors
    )


def _job(job: JobView, now: float) -> JobSummary:
    suspects = job.stall.suspects if job.stall else ()
    ranks = [
        RankSummary(
            rank=rank.rank,
            state=rank.state.value,
            basis=rank.basis,
            pid=rank.pid,
            last_completed={printable(g.name): g.completed for g in rank.groups if g.completed is not None},
            seconds_since_progress=None if rank.last_progress is None else round(max(now - rank.last_progress, 0), 1),
            waiting_in=describe_wait(rank) if rank.state is RankState.WAITING else None,
            frame=rank.frame or None,
            suspect=rank.rank in suspects,
        )
        for rank in job.ranks
    ]
    return JobSummary(
        training_namespace=job.key.namespace,
        training_job=job.key.name,
        world_size=job.world_size,
        step=job.training.step,
        verdict=_verdict(job, now),
        stalled=job.stall is not None,
        suspect_ranks=suspects,
        ranks=ranks,
        partial=_partial(job),
        cannot_page=REMEDIES[job.blindness] if job.blindness else None,
        unreadable_recorders=[
            f"the probe cannot read the recorder of PyTorch {torch}, because {RECORDER_TROUBLES[reason]}"
            for torch, reason in job.unreadable_recorders
        ],
    )


def _verdict(job: JobView, now: float) -> str:
    if stall := job.stall:
        suspects = describe_suspects(job, stall)
        unnamed = "no suspect on this node" + (f" ({stall.cause})" if stall.cause is not StallCause.UNKNOWN else "")
        return f"stalled for {now - stall.since:.0f} s: {'; '.join(suspects) or unnamed}"
    states = sorted({rank.state.value for rank in job.ranks})
    if job.log.cause and not {"running", "starting"}.intersection(states):
        timeouts = sum(job.log.timeouts.values())
        return (
            f"failed: {job.log.cause}"
            + (f" on rank {rank_ranges(job.log.suspects)}" if job.log.suspects else "")
            + (f", {timeouts} timeout{'s' * (timeouts > 1)} logged" if timeouts else "")
        )
    return ", ".join(states) or ("unknown" if job.blindness else "no failure in its log")


def _partial(job: JobView) -> list[str]:
    if job.only_quotes:
        return ["its timeouts are quotations from some other log, and raise no alert"]
    if job.mixes_worlds:
        return ["several launches share this name, so no rank can be named; give each its own NCCL_EXPORTER_JOB"]
    if not job.ranks:
        return (
            []
            if job.blindness is Blindness.NO_RANK_NUMBERS
            else ["known from its log alone, so a stall would not be seen"]
        )
    reasons = sorted({f"probe: {note}" for rank in job.ranks for note in rank.notes})
    if len(job.ranks) < (job.world_size or 0):
        reasons.append(f"this node holds {len(job.ranks)} of {job.world_size} ranks; Prometheus joins the rest")
    unprobed = [
        r.rank for r in job.ranks if r.basis is Basis.PASSIVE and not r.notes and r.state is not RankState.STARTING
    ]
    if unprobed:
        reasons.append(f"no probe in rank {rank_ranges(unprobed)}; launch with `nccl-exporter run --` for one")
    return reasons
