"""A snapshot in words: what `/status` serves, and what the landing page and `status` both show."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from nccl_exporter import __version__
from nccl_exporter.blame import Kind, RankEvidence
from nccl_exporter.events.positions import Wait
from nccl_exporter.events.probe import RecorderTrouble
from nccl_exporter.events.ranks import Basis, RankState
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.live.snapshot import Blindness, JobView, Snapshot
from nccl_exporter.outputs import words
from nccl_exporter.state.health import CollectorView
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
    """Its fields are the keys of `/status`, as are those of the types after it."""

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
    threshold_seconds: float | None = None  # None for a job that is known from its log alone
    muted: bool = False
    bad_settings: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return job_title(self.training_namespace, self.training_job)

    @property
    def heading(self) -> str:
        return self.verdict if self.step is None else f"{self.verdict} (step {self.step})"

    def notices(self) -> Iterator[tuple[str, bool]]:
        """Sentences about its settings and what cannot be seen, each with whether it is alarming."""
        if self.threshold_seconds is not None:
            yield words.describe_threshold(self.threshold_seconds, is_muted=self.muted), False
        yield from ((f"{problem}.", True) for problem in self.bad_settings)
        if self.cannot_page:
            yield f"A hang would not be seen from this node: {self.cannot_page}.", True
        yield from ((f"No sequence numbers: {trouble}.", True) for trouble in self.unreadable_recorders)
        yield from ((f"Partial view: {reason}.", False) for reason in self.partial)


class NodeSummary(Struct):
    schema_version: int
    version: str
    node: str
    jobs: list[JobSummary]
    collectors: list[CollectorView]

    def blind_spots(self) -> list[str]:
        return [f"the {c.name} collector is down: {c.detail}" for c in self.collectors if c.expected and not c.up]


def summarise(snapshot: Snapshot) -> NodeSummary:
    collectors = [replace(each, detail=printable(each.detail, 400)) for each in snapshot.health.collectors]
    jobs = [_job(job, snapshot.at.wall) for job in snapshot.jobs]
    return NodeSummary(1, __version__, snapshot.node, jobs, collectors)


def _job(job: JobView, now: float) -> JobSummary:
    suspects = job.verdict.suspects if job.is_stalled else ()
    ranks = [
        RankSummary(
            rank=rank.rank,
            state=str(rank.state),
            basis=rank.basis,
            pid=rank.pid,
            last_completed={printable(g.name): g.completed for g in rank.groups if g.completed is not None},
            seconds_since_progress=None if rank.last_progress is None else round(max(now - rank.last_progress, 0), 1),
            waiting_in=describe_wait(rank) if rank.state is RankState.WAITING else None,
            frame=rank.line or None,
            suspect=rank.rank in suspects,
        )
        for rank in job.ranks
    ]
    return JobSummary(
        training_namespace=job.key.namespace,
        training_job=job.key.name,
        world_size=job.evidence.world_size or None,
        step=job.training.step,
        verdict=_verdict(job, now),
        stalled=job.is_stalled,
        suspect_ranks=suspects,
        ranks=ranks,
        partial=_partial(job),
        cannot_page=REMEDIES[job.blindness] if job.blindness else None,
        unreadable_recorders=[
            f"the probe cannot read the recorder of PyTorch {torch}, because {RECORDER_TROUBLES[reason]}"
            for torch, reason in job.unreadable_recorders
        ],
        threshold_seconds=round(job.threshold, 1) if job.ranks else None,
        muted=not job.paging,
        bad_settings=job.bad_settings,
    )


def describe_wait(rank: RankEvidence) -> str:
    wait = rank.waits[0] if rank.waits else Wait()
    if wait.seq is not None:
        return printable(f"{wait.op or 'a collective'} {wait.seq} of group {words.describe_group(wait)}")
    if len(wait.peers) > 1:
        return f"a batch of sends and receives with ranks {rank_ranges(wait.peers)}"
    if wait.peers:
        return f"{wait.op} {'to' if wait.op == 'send' else 'from'} rank {wait.peers[0]}"
    return wait.op or "an operation that cannot be seen"


def describe_suspects(job: JobView) -> list[str]:
    verdict = job.verdict
    ranks = (words.describe_suspect(verdict.kind, rank) for rank in job.evidence.select(verdict.suspects))
    return [*map(words.describe_breakdown, verdict.breakdowns), *ranks]


def _verdict(job: JobView, now: float) -> str:
    verdict, log = job.verdict, job.log
    if verdict.excuse:
        return words.headline(verdict, job.evidence)
    if job.is_stalled:
        unnamed = "no suspect on this node" + ("" if verdict.kind is Kind.NONE else f" ({verdict.stall_cause})")
        if verdict.kind is Kind.CYCLE:
            unnamed = words.headline(verdict, job.evidence)
        return f"stalled for {now - job.stalled_since:.0f} s: {'; '.join(describe_suspects(job)) or unnamed}"
    if not verdict.failed:
        states = ", ".join(sorted(job.evidence.states))
        return states or ("unknown" if job.blindness else "no failure in its log")
    # With ranks out of sight nobody is a suspect, but this node's logs still blame whom they blame.
    blamed = log.failure.suspects if log.failure and log.failure.cause is verdict.cause else ()
    text = f"failed: {verdict.cause}" + (f" on rank {rank_ranges(blamed)}" if blamed else "")
    if timeouts := sum(log.timeouts.values()):
        text += f", {timeouts} {'timeout' if timeouts == 1 else 'timeouts'} logged"
    return text


def _partial(job: JobView) -> list[str]:
    if job.only_quotes:
        return ["its timeouts are quotations from some other log, and raise no alert"]
    if job.evidence.mixes_worlds:
        return [words.SHARED_NAME]
    if not job.ranks:
        has_processes = job.blindness is Blindness.NO_RANK_NUMBERS
        return [] if has_processes else ["known from its log alone, so a stall would not be seen"]
    reasons = sorted({f"probe: {note}" for rank in job.ranks for note in rank.notes})
    if job.evidence.unseen:
        reasons.append(
            f"this node holds {len(job.ranks)} of {job.evidence.world_size} ranks; Prometheus joins the rest"
        )
    unprobed = [
        r.rank for r in job.ranks if r.basis is Basis.PASSIVE and not r.notes and r.state is not RankState.STARTING
    ]
    if unprobed:
        reasons.append(f"no probe in rank {rank_ranges(unprobed)}; launch with `nccl-exporter run --` for one")
    return reasons
