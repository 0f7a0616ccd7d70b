"""One job as this node sees it: its ranks here, and what its logs have said."""

from collections.abc import Iterable

from nccl_exporter.events.base import Instant, JobKey
from nccl_exporter.events.logs import CollectiveTimed, LogEvent, NonFiniteLoss, Progress, Transport
from nccl_exporter.events.probe import surely_moved_at
from nccl_exporter.events.ranks import Process, Proof
from nccl_exporter.events.schedulers import Pod
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.state.latency import Latency
from nccl_exporter.state.provenance import Provenance
from nccl_exporter.state.rank import Rank
from nccl_exporter.state.training import Training


class Job:
    def __init__(self, key: JobKey, now: float, written_at: float) -> None:
        self.key = key
        self.members: dict[str, Rank] = {}  # by process key; several may claim one rank
        self.unnumbered: list[Process] = []
        self.restarts = 0
        self.active_at = now
        self.written_at = written_at  # Unix time of its last sign of life, which may be long before it was found
        self.provenance = Provenance()
        self.log = JobLog()
        self.log_events = 0
        self.log_changes = 0  # of those, the ones that are no step
        self.log_pod: Pod | None = None
        # Every pod's output is watched, and most pods do not train.
        self.needs_proof = False
        self.training = Training()
        self.latency = Latency()
        self.transports: set[str] = set()

    def admit(self, rank: Rank) -> list[Rank]:
        """Add a rank. Returns the ranks that it shows to be of an earlier run."""
        earlier = [old for old in self.members.values() if old.ended and old.ended.mono < rank.started.mono + 0.02]
        for old in earlier:
            del self.members[old.process.key]
        self.restarts += bool(earlier)
        self.members[rank.process.key] = rank
        self.needs_proof = False
        return earlier

    def ranks(self) -> list[Rank]:
        """One process for each rank: the best proven, and of equals the newest."""
        ordered = sorted(self._unparked(), key=lambda rank: (rank.process.proof, rank.started))
        return [rank for _, rank in sorted({rank.number: rank for rank in ordered}.items())]

    def _unparked(self) -> list[Rank]:
        """Less the spares, and the processes that were left out when the others made a new group."""
        members = list(self.members.values())
        joins = [(rank.record.joined or 0, rank) for rank in members if rank.record]
        if not joins:
            return members
        joined, newest = max(joins, key=lambda join: join[0])
        # A spare has the numbers that its launcher gave it, which count the spares too.
        members = [rank for rank in members if not rank.has_never_joined or rank.world_size == newest.world_size]
        earlier = {rank for rank in members if _moved_only_before(rank, joined)}
        if not earlier:
            return members
        taken = {rank.number for rank in members if rank not in earlier}
        # Until the new group makes progress, it may be waiting for those that it has room for.
        has_regrouped = any(rank.rejoined is not None for rank in members)
        is_under_way = has_regrouped and newest.record is not None and newest.record.progress is not None
        awaited = {rank for rank in earlier if rank.world_size == newest.world_size and rank.number not in taken}
        parked = earlier if is_under_way else earlier - awaited
        return [rank for rank in members if rank not in parked]

    def mixes_worlds(self) -> bool:
        """Live ranks of two launches under one name. One that stopped before the newest began is only a leftover."""
        live = [rank for rank in self._unparked() if not rank.ended and rank.process.proof > Proof.LAUNCHED]
        newest = max((rank.started.mono for rank in live), default=0)
        current = [rank for rank in live if ((rank.record and rank.record.progress) or newest) >= newest]
        # One process can be seen in two ways, but not twice in one way.
        claims = {(rank.number, rank.process.proof) for rank in current}
        return len(claims) < len(current) or len({rank.world_size for rank in current}) > 1

    def add_log_events(
        self, events: Iterable[tuple[LogEvent, float | None]], file: str, now: Instant, live: bool
    ) -> int:
        """Each comes with its Unix time, where it has one. Returns how many a limit turned away."""
        refused = -self.log.dropped
        # `isinstance` is slow to say no of a Struct, and a flood brings many events.
        for event, at in events:
            if type(event) is CollectiveTimed:
                self.needs_proof = False
                refused += not self.latency.observe(
                    event.op, event.size_bytes, event.seconds, "inspector", event.bus_bytes_per_second
                )
                continue
            self.log.add(event, file, at)
            self.log_events += 1
            if type(event) is Progress:
                self._note_progress(event, now.mono if live or at is None else now.mono - (now.wall - at), live)
                continue
            self.log_changes += 1
            if type(event) is NonFiniteLoss:
                self.training.add_nonfinite(event, file, at)
            elif type(event) is Transport:
                self.transports.add(event.name)
        return refused + self.log.dropped

    def cut_log(self, keep: int) -> None:
        self.log.cut(keep, {rank.number for rank in self.members.values()})
        self.log_events += 1
        self.log_changes += 1

    def note_ranks_progress(self, now: Instant) -> None:
        """On most nodes no rank logs steps, so only this shows that an error there was survived."""
        if not self.members or not self.log.has_failed:
            return
        all_moved = min(((rank.record.progress or 0) if rank.record else 0 for rank in self.ranks()), default=0)
        if all_moved and self.log.note_progress(now.wall - (now.mono - all_moved)):
            self.log_events += 1
            self.log_changes += 1

    def _note_progress(self, event: Progress, at: float, live: bool) -> None:
        if self.training.note_step(event, at, live):
            for rank in self.members.values():
                if rank.record is None:
                    rank.progressed()
        if event.step is None or self.log.is_last_step(event):
            self.training.note_figures(event)

    @property
    def is_empty(self) -> bool:
        return not (self.members or self.unnumbered or self.log_events or self.latency.histograms)

    @property
    def is_training(self) -> bool:
        return not self.needs_proof or self.log.is_training


def _moved_only_before(rank: Rank, time: float) -> bool:
    record = rank.record
    if record is None or record.first_progress is None or record.progress is None:
        return False
    return surely_moved_at(record.first_progress, record.progress) < time
