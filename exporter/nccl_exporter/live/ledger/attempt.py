"""One attempt of a job on this node: when it started, trained and ended. It adds to the job's spans."""

from collections.abc import Mapping, Sequence

from nccl_exporter.events.base import Instant
from nccl_exporter.events.probe import Account
from nccl_exporter.goodput.phases import Claim
from nccl_exporter.goodput.spans import Spans
from nccl_exporter.goodput.table import BOOKED_CAUSES, Booked, Steps, leading, merge_slots, recent_slots
from nccl_exporter.live.ledger.hangs import Hangs
from nccl_exporter.live.ledger.logged import Beats, LoggedSteps
from nccl_exporter.live.snapshot import JobView, LogView
from nccl_exporter.state.rank import Rank
from nccl_probe.probe_parts.wire import SLOT_SECONDS

# Nothing is claimed under a name for this long, since the pod's or Slurm's word on it may still come.
NAME_SETTLES = 10.0
_LONGEST_START = 3600.0  # After that, the probe may simply not see how the job trains.
_NOTICED_WITHIN = 3.0
_PROBES_DECIDE_WITHIN = 30.0


class Attempt:
    """Its own times are monotonic, and those in spans are Unix time."""

    def __init__(
        self, spans: Mapping[Claim, Spans], ranks: Sequence[Rank], view: JobView, lacks_owner: bool, now: Instant
    ) -> None:
        self._spans, self._ranks = spans, ranks
        self._began = _began(ranks)
        self._counts_from = max(self._began, min(_unclaimed_since(rank, lacks_owner) for rank in ranks))
        self._is_seen_from_start = now.mono - self._began < NAME_SETTLES
        self._accounts: dict[int, Account] = {}
        self._hangs, self._beats, self._logged = Hangs(spans), Beats(), LoggedSteps(view.training.step)
        self._is_at_last_step = False
        self.moved_at: float | None = None
        self.has_finished: bool | None = None  # None until its end is judged

    def is_followed_by(self, ranks: Sequence[Rank]) -> bool:
        """Not where a wrapper gives way to its child, or one rank is replaced while the others go on."""
        began = _began(ranks)
        has_stopped = self.moved_at is not None and self.moved_at - _NOTICED_WITHIN < began
        return began > self._began + 1 and (has_stopped or all(rank.ended for rank in self._ranks))

    def follow(self, ranks: Sequence[Rank], view: JobView, stepped_at: float | None, now: Instant) -> None:
        self._ranks, ahead = ranks, now.wall - now.mono
        self._take_accounts()
        ended = self.ended_at(now)
        self._hangs.follow(view, {rank.number: _cause(rank) for rank in ranks}, ended or now.wall)
        moves = [rank.last_progress - ahead for rank in view.ranks if rank.last_progress]
        self.moved_at = max(moves, default=self.moved_at)
        self._is_at_last_step = bool(view.training.total and view.training.step == view.training.total)
        self._follow_training(view.training.step, stepped_at, now)
        began, until = self._counts_from + ahead, ended or now.wall
        self._spans[Claim.STARTING].add(began, (self._started_at(until - ahead) or self._began) + ahead)
        if self._accounts and not ended:
            # So that time which the probes are about to decide does not show as unknown meanwhile.
            until = min(max(self._booked_until() + ahead, until - _PROBES_DECIDE_WITHIN), until)
        self._spans[Claim.PRESENT].add(began, until)

    def _take_accounts(self) -> None:
        for rank in self._ranks:
            if rank.record and rank.record.account and rank.record.account.since is not None:
                self._accounts[rank.number] = rank.record.account

    def _follow_training(self, step: int | None, stepped_at: float | None, now: Instant) -> None:
        is_live = stepped_at is not None and stepped_at > max(self._began, now.mono - _NOTICED_WITHIN)
        is_new_step = self._logged.is_new(step) and is_live
        records = [rank.record for rank in self._ranks if rank.record]
        if not self._accounts and not any(record.account for record in records):
            # The probe of an earlier release books nothing, but tells its progress.
            beat = self.moved_at if records else stepped_at if is_new_step else None
            for began, ended in self._beats.training_until(beat):
                self._spans[Claim.SEEN].add(began + now.wall - now.mono, ended + now.wall - now.mono)
        if is_new_step and step:
            self._logged.add(step, self._trained())

    def _started_at(self, until: float) -> float | None:
        """How far start-up is known to have lasted."""
        if self._accounts:
            return min(min(account.since or 0 for account in leading(self._accounts.values())), until)
        if any(rank.record.account if rank.record else rank.process.has_probe for rank in self._ranks):
            return min(until, self._began + _LONGEST_START)
        return self._beats.began_after if self._is_seen_from_start else None

    def _trained(self) -> float:
        return min((account.trained for account in leading(self._accounts.values())), default=self._beats.trained)

    def _booked_until(self) -> float:
        return max((account.until for account in leading(self._accounts.values())), default=0)

    @property
    def has_trained(self) -> bool:
        return self._trained() > 0

    def ended_at(self, now: Instant) -> float | None:
        """In Unix time, once every rank has gone."""
        ends = [rank.ended.wall_as_of(now) for rank in self._ranks if rank.ended]
        return max(ends) if len(ends) == len(self._ranks) else None

    def judge_end(self, log: LogView, terminated_at: float | None, now: Instant) -> None:
        ended = self.ended_at(now)
        if ended:
            self._take_accounts()  # Their last words may have come together with the next attempt.
        moved_at = (self.moved_at or self._began) + now.wall - now.mono - _NOTICED_WITHIN
        has_failed = max(log.failed_at or 0, terminated_at or 0) > moved_at
        has_failed |= not ended or any(rank.exit_code for rank in self._ranks)
        # A rank that is killed logs nothing, and its exit code is seldom seen.
        was_killed = self._accounts and not any(account.has_finished for account in self._accounts.values())
        is_sure = self._is_at_last_step or any(rank.exit_code == 0 for rank in self._ranks)
        self.has_finished = not has_failed and (is_sure or not was_killed)
        if not self.has_finished:
            self._hangs.note_death(ended or now.wall, log.last_timeout_at)

    def hand_over_to(self, successor: "Attempt", now: Instant) -> None:
        ahead, ended = now.wall - now.mono, self.ended_at(now)
        held = set(map(_holder, self._ranks)) & set(map(_holder, successor._ranks))
        launchers = {rank.process.parent for rank in self._ranks} & {rank.process.parent for rank in successor._ranks}
        # Outside a scheduler nothing holds GPUs for a job, but they do idle until a failed one is started again.
        keeps_gpus = any(map(any, held)) or bool(held and (launchers - {None} or not self.has_finished))
        until = successor._began + ahead if keeps_gpus or not ended else ended
        self._spans[Claim.PRESENT].add(self._counts_from + ahead, until)
        if keeps_gpus:
            last_known = max(self._booked_until(), self.moved_at or 0) + ahead
            is_told = bool(self._accounts) or self._hangs.end > last_known
            stopped = max(last_known, self._hangs.end) if is_told else ended or until
            self._spans[Claim.RESTARTING].add(stopped, until)

    def booked(self, now: Instant) -> Booked | None:
        if not self._accounts:
            return None
        ahead, slots = now.wall - now.mono, merge_slots(self._accounts.values())
        since = min(account.since or 0 for account in leading(self._accounts.values()))
        if since < self._counts_from - _NOTICED_WITHIN:
            slots = {slot: each for slot, each in slots.items() if slot * SLOT_SECONDS >= self._counts_from + ahead}
        horizon = recent_slots(now.wall)[0] * SLOT_SECONDS
        for cause, stalls in self._hangs.inside.items():
            stalls.forget_before(horizon)
            for slot, seconds in stalls.by_slot().items():
                if cause in slots.get(slot, {}):
                    slots[slot][cause] = max(slots[slot][cause] - seconds, 0)
        return Booked(max(since + ahead, horizon), min(self._booked_until() + ahead, now.wall), slots)

    def steps(self, now: Instant) -> Steps | None:
        steps, ahead = self._logged.steps(self._trained()), now.wall - now.mono
        began, moved_at = (round(time + ahead, 1) for time in (self._began, self.moved_at or self._began))
        return steps and steps._replace(began=began, moved_at=moved_at, has_finished=bool(self.has_finished))


def _began(ranks: Sequence[Rank]) -> float:
    return min(rank.rejoined or rank.started.mono for rank in ranks)


def _unclaimed_since(rank: Rank, lacks_owner: bool) -> float:
    """Its earlier time may have been claimed under another name, by this daemon or the one before."""
    if rank.renamed_at is not None and rank.renamed_at - rank.found_at > NAME_SETTLES:
        return rank.renamed_at
    return rank.found_at if lacks_owner and rank.found_at - rank.started.mono > NAME_SETTLES else 0


def _cause(rank: Rank) -> str:
    account = rank.record and rank.record.account
    return account.cause if account and account.cause in BOOKED_CAUSES else ""


def _holder(rank: Rank) -> tuple[str | None, ...]:
    """What the GPUs were given to. A Slurm job that is requeued keeps its id, and gives them up meanwhile."""
    return rank.process.pod_uid, rank.process.slurm_id, rank.env.get("SLURM_RESTART_COUNT")
