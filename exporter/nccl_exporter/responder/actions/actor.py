"""Takes the actions that are switched on, once each, and stores each of them and each refusal."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from nccl_exporter.blame import Status, Verdict
from nccl_exporter.events.base import JobKey
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.words import describe_breakdown
from nccl_exporter.responder import incident_updates
from nccl_exporter.responder.actions import preconditions
from nccl_exporter.responder.actions.plan import Case, Refused, Scheduler, SchedulerError, Step
from nccl_exporter.responder.job_poller import Look
from nccl_exporter.responder.metrics import Counters
from nccl_exporter.responder.records import NODE_ACTIONS, Action, ActionRecord, Incident, Outcome, Result
from nccl_exporter.responder.store import Store, incidents, journal
from nccl_exporter.text import printable

log = logging.getLogger(__name__)

_CONFIRMED_AFTER = 5.0
_FRESH_FOR = 20.0
_SETBACKS_BORNE = 5
_RESTART_WITHIN = 1800  # A large image and a large checkpoint take minutes each.
_ASK_AGAIN_AFTER = 60.0  # so that a job can still opt in, and the scheduler is not asked at every look


class Policy(NamedTuple):
    budget: journal.Budget
    after: float  # seconds of the stall
    is_dry_run: bool = False


@dataclass
class _Watch:
    incident: int
    verdict: tuple[object, ...]
    allowed_since: dict[Action, float]
    ask_at: float = 0.0
    setbacks: int = 0


class _Unsettled(NamedTuple):
    row: int
    incident: Incident
    record: ActionRecord


class _TryAgain(Exception):
    """At the next look."""


class Actor:
    def __init__(
        self,
        store: Store,
        schedulers: Mapping[Action, Scheduler],
        policy: Policy,
        counters: Counters,
        require_no_silence: Callable[[JobKey], Awaitable[None]],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`schedulers` has an entry for each action that is switched on."""
        self._store, self._schedulers, self._policy = store, schedulers, policy
        self._counters, self._clock = counters, clock
        self._require_no_silence = require_no_silence
        self._watches: dict[JobKey, _Watch] = {}
        self._unsettled: dict[JobKey, list[_Unsettled]] = {}

    def awaits_restart(self, key: JobKey) -> bool:
        return key in self._unsettled

    async def consider(self, key: JobKey, incident: Incident | None, look: Look) -> None:
        """To be called with every look. An action needs two in a row that allow it, with the same verdict."""
        await self._settle(key, look)
        watch, job = self._watches.pop(key, None), look.job
        if not (self._schedulers and job and job.status is Status.STALLED):
            return
        if not incident or incident.outcome is not Outcome.OPEN:
            return
        if not watch or (watch.incident, watch.verdict) != (incident.id, _gist(job.verdict)):
            watch = _Watch(incident.id, _gist(job.verdict), {})
        self._watches[key] = watch
        allowed = await self._allowed(incident, job, look)
        watch.allowed_since = {action: watch.allowed_since.get(action, look.time) for action in allowed}
        due = [action for action, since in watch.allowed_since.items() if look.time - since >= _CONFIRMED_AFTER]
        if due and (job.stalled_for or 0) >= self._policy.after and look.time >= watch.ask_at:
            try:
                await self._act(due, _case(incident, job, look), look, is_patient=watch.setbacks < _SETBACKS_BORNE)
                watch.ask_at = look.time + _ASK_AGAIN_AFTER
            except _TryAgain:
                watch.setbacks += 1

    async def _allowed(self, incident: Incident, job: WholeJob, look: Look) -> list[Action]:
        tried = await self._store.read(partial(journal.tried, incident=incident.id, is_dry_run=self._policy.is_dry_run))
        allowed = []
        for action in Action:
            if (
                action not in self._schedulers
                or action in tried
                or (action is Action.CANCEL and Action.REQUEUE in tried)
            ):
                continue
            try:
                preconditions.check_sight(job, look)
                (preconditions.check_node if action in NODE_ACTIONS else preconditions.check_job)(job)
                allowed.append(action)
            except Refused as refusal:
                await self._refuse(incident, action, "", str(refusal))
        return allowed

    async def _act(self, actions: list[Action], case: Case, look: Look, is_patient: bool) -> None:
        if not (steps := await self._plan(actions, case, is_patient)):
            return
        try:
            await self._require_no_silence(case.incident.key)
        except Refused as refusal:
            for action, step in steps:
                await self._refuse(case.incident, action, step.target, str(refusal))
            return
        # What is acted on is what is kept, and it is kept before the job is gone.
        evidence = await asyncio.to_thread(incidents.evidence_of, case.job)
        if await self._store.write(lambda db: incidents.save_if_open(db, case.incident, evidence)):
            for action, step in steps:
                await self._take(action, step, case.incident, look)

    async def _plan(self, actions: list[Action], case: Case, is_patient: bool) -> list[tuple[Action, Step]]:
        steps: list[tuple[Action, Step]] = []
        for action in actions:
            if action is Action.CANCEL and any(planned is Action.REQUEUE for planned, _ in steps):
                continue
            try:
                steps += [(action, step) for step in await self._schedulers[action].plan(action, case)]
            except Refused as refusal:
                await self._refuse(case.incident, action, "", str(refusal))
            except SchedulerError as error:
                self._counters.errors.labels("scheduler").inc()
                await self._refuse(case.incident, action, "", f"the scheduler could not be asked: {error}")
                # Or the job would return to a broken node, or be cancelled although it could have been requeued.
                if is_patient:
                    raise _TryAgain from None
                if action is Action.REQUEUE:
                    break
        return steps

    async def _take(self, action: Action, step: Step, incident: Incident, look: Look) -> None:
        is_dry_run = self._policy.is_dry_run
        result, reason = Result.DRY_RUN if is_dry_run else Result.STARTED, incident.summary
        own_key = f"{result} {incident.id} {action} {step.target}"
        record = ActionRecord(time=self._clock(), action=action, target=step.target, result=result, reason=reason)
        once = own_key if is_dry_run else step.once or own_key
        claim = await self._store.write(lambda db: journal.claim(db, incident, record, once, self._policy.budget))
        if claim.refusal:
            await self._refuse(incident, action, step.target, claim.refusal)
            return
        # Last of all, since the scheduler and the disk may both have been slow.
        if not 0 <= self._clock() - look.time < _FRESH_FOR:
            await self._store.write(lambda db: journal.withdraw(db, claim.row))
            await self._refuse(incident, action, step.target, "the evidence grew old while it was checked")
            raise _TryAgain
        if not is_dry_run:
            try:
                result, reason = Result.DONE, ". ".join(filter(None, [reason, await step.take()]))
            except SchedulerError as error:
                result, reason = Result.FAILED, printable(str(error), 600)
            if step.awaits_restart and result is Result.DONE:
                self._unsettled.setdefault(incident.key, []).append(_Unsettled(claim.row, incident, record))
                log.info("incident %d: %s %s: it now waits for the job to run again", incident.id, action, step.target)
                return
            await self._store.write(lambda db: journal.settle(db, claim.row, result, reason))
        self._tell(incident, action, step.target, result, reason)

    async def _settle(self, key: JobKey, look: Look) -> None:
        """Ends the actions that were waiting for the job to run again."""
        for each in list(self._unsettled.get(key, ())):
            record = each.record
            if _runs_again(look, since=record.time):
                result, reason = Result.DONE, record.reason
            elif look.time - record.time > _RESTART_WITHIN:
                result, reason = (
                    Result.FAILED,
                    f"the job was not seen to run again within {_RESTART_WITHIN // 60} minutes",
                )
            else:
                continue
            await self._store.write(partial(journal.settle, row=each.row, result=result, reason=reason))
            self._tell(each.incident, record.action, record.target, result, reason)
            self._unsettled[key].remove(each)
        if not self._unsettled.get(key):
            self._unsettled.pop(key, None)

    async def _refuse(self, incident: Incident, action: Action, target: str, reason: str) -> None:
        reason = printable(reason, 600)
        record = ActionRecord(time=self._clock(), action=action, target=target, result=Result.REFUSED, reason=reason)
        if await self._store.write(lambda db: journal.refuse(db, incident.id, record)):
            self._tell(incident, action, target, Result.REFUSED, reason)

    def _tell(self, incident: Incident, action: Action, target: str, result: Result, reason: str) -> None:
        self._counters.actions.labels(action, result).inc()
        log.info("incident %d: %s: %s: %s", incident.id, f"{action} {target}".strip(), result, reason)


def _runs_again(look: Look, since: float) -> bool:
    """Ranks that give up look for a moment as if they ran, so some must also be new."""
    job = look.job
    if not job or job.evidence.unseen or set(job.states) != {RankState.RUNNING}:
        return False
    return any(look.by_our_clock(rank.attempt_began) >= since for rank in job.ranks.values())


def _gist(verdict: Verdict) -> tuple[object, ...]:
    return verdict.kind, verdict.suspects, verdict.broken_node


def _case(incident: Incident, job: WholeJob, look: Look) -> Case:
    return Case(
        incident=incident_updates.with_verdict_of(incident_updates.incident_of(job, look), incident),
        job=job,
        targets=look.targets,
        started=look.by_our_clock(min(rank.started for rank in job.ranks.values())),
        broken_node=job.verdict.broken_node,
        breakdown=printable(", ".join(map(describe_breakdown, job.verdict.breakdowns[:4]))),
    )
