"""Follows a job's attempts on this node, and gives its claims. `nccl_exporter.goodput` says what those are."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from nccl_exporter.events.base import Instant
from nccl_exporter.goodput.phases import Claim, Happening
from nccl_exporter.goodput.spans import Spans
from nccl_exporter.goodput.table import Booked, Claims, Steps, claimed_seconds, recent_slots, slot_of
from nccl_exporter.live.ledger.attempt import NAME_SETTLES, Attempt
from nccl_exporter.live.snapshot import JobView
from nccl_exporter.state.job import Job
from nccl_exporter.state.rank import Rank
from nccl_probe.probe_parts.wire import SLOT_SECONDS

_WORKED_OUT_EVERY = 3.0
_LOGS_SETTLE = 10.0  # An error can reach the log after its rank has gone.
_RULES_READ_WITHIN = 60.0  # a scrape, and a turn of the rules
_MOST_ATTEMPTS = 128


class Ledger:
    def __init__(self) -> None:
        self._spans: defaultdict[Claim, Spans] = defaultdict(Spans)
        self._attempt: Attempt | None = None
        self._earlier: list[Booked] = []
        self._failures: list[float] = []
        self._last_steps: Steps | None = None  # of the attempt before
        self._last_steps_until = 0.0
        self._claims = Claims()
        self._updated_at = 0.0
        self._due_at: float | None = None

    def update(self, job: Job, ranks: Sequence[Rank], view: JobView, lacks_owner: bool, now: Instant) -> Claims:
        if not ranks and not job.unnumbered:
            return Claims()
        if self._due_at is None:
            self._due_at, self._updated_at = now.mono + NAME_SETTLES, now.mono
        if job.unnumbered:
            self._spans[Claim.PRESENT].add(now.wall - (now.mono - self._updated_at), now.wall)
        if ranks:
            self._follow(job, ranks, view, lacks_owner, now)
        self._updated_at = now.mono
        if now.mono >= self._due_at:
            self._due_at = now.mono + _WORKED_OUT_EVERY
            self._claims = self._work_out(len(ranks) + len(job.unnumbered), view.evidence.mixes_worlds, now)
        return self._claims

    def _follow(self, job: Job, ranks: Sequence[Rank], view: JobView, lacks_owner: bool, now: Instant) -> None:
        attempt = self._attempt
        if attempt is None or attempt.is_followed_by(ranks):
            self._attempt = Attempt(self._spans, ranks, view, lacks_owner, now)
            if attempt:
                self._judge_end(attempt, job, view, now)
                attempt.hand_over_to(self._attempt, now)
                self._earlier += filter(None, [attempt.booked(now)])
                if now.mono >= self._last_steps_until and (steps := attempt.steps(now)):
                    self._last_steps, self._last_steps_until = steps, now.mono + _RULES_READ_WITHIN
            attempt = self._attempt
        attempt.follow(ranks, view, job.training.moved_at, now)
        if now.wall - (attempt.ended_at(now) or now.wall) > _LOGS_SETTLE:
            self._judge_end(attempt, job, view, now)

    def _judge_end(self, attempt: Attempt, job: Job, view: JobView, now: Instant) -> None:
        if attempt.has_finished is not None:
            return
        attempt.judge_end(view.log, job.log.terminated_at, now)
        if attempt.moved_at is not None and attempt.has_trained and not attempt.has_finished:
            # The time of the last progress is much the same on every node.
            self._failures.append(now.wall - (now.mono - attempt.moved_at))

    def _work_out(self, ranks: int, mixes_worlds: bool, now: Instant) -> Claims:
        slots = recent_slots(now.wall)
        horizon = slots[0] * SLOT_SECONDS
        for each in self._spans.values():
            each.forget_before(horizon)
        self._earlier = [each for each in self._earlier[-_MOST_ATTEMPTS:] if each.until > horizon]
        self._failures = [at for at in self._failures[-_MOST_ATTEMPTS:] if at > horizon]
        if mixes_worlds or self._attempt is None:
            return Claims(claimed_seconds({Claim.PRESENT: self._spans[Claim.PRESENT]}, (), slots), ranks=ranks)
        booked = [*self._earlier, *filter(None, [self._attempt.booked(now)])]
        happenings = Counter((slot_of(at), Happening.FAILURE) for at in self._failures)
        for slot in slots:
            saves = sum(each.slots.get(slot, {}).get(Happening.SAVE, 0) for each in booked)
            happenings[slot, Happening.SAVE] = round(saves)
        seconds = claimed_seconds(self._spans, booked, slots)
        steps = self._last_steps if now.mono < self._last_steps_until else self._attempt.steps(now)
        return Claims(seconds, +happenings, ranks, steps)
