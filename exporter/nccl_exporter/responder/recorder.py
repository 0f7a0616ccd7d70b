"""Follows each job from its page to the end of its incident, and stores what it sees."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial

from nccl_exporter import limits
from nccl_exporter.events.base import JobKey
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.responder import incident_updates, missed
from nccl_exporter.responder.actions.actor import Actor
from nccl_exporter.responder.job_poller import JobPoller, Look
from nccl_exporter.responder.metrics import Counters
from nccl_exporter.responder.page_history import PageHistory
from nccl_exporter.responder.records import FROM_PROMETHEUS, Incident, Outcome
from nccl_exporter.responder.store import StorageError, Store, incidents
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.text import printable

log = logging.getLogger(__name__)

# A rank that gives up looks like one that runs, for a moment.
_RECOVERY_HOLDS_FOR = 5.0


class Delivery(StrEnum):
    RECORDED = "recorded"  # now, or earlier
    IGNORED = "ignored"
    UNKNOWN_JOB = "unknown_job"
    RETRY = "retry"


class Recorder:
    def __init__(
        self, store: Store, poller: JobPoller, history: PageHistory, actor: Actor, counters: Counters, interval: float
    ) -> None:
        self._store, self._poller, self._actor, self._counters = store, poller, actor, counters
        self._history, self._interval = history, interval
        self._looks: dict[JobKey, asyncio.Task[tuple[Incident | None, Look]]] = {}
        self._followers: dict[JobKey, asyncio.Task[None]] = {}
        self._asked_for: set[JobKey] = set()
        self._running_since: dict[JobKey, float] = {}

    async def resume(self) -> None:
        for key in await self._store.read(incidents.open_jobs):
            self._start_following(key)

    async def stop(self) -> None:
        tasks = [*self._followers.values(), *self._looks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def deliver(self, key: JobKey) -> tuple[Delivery, str]:
        """With the reason. Once this returns RECORDED, the incident is on disk."""
        if key not in self._looks and len(self._looks) >= limits.WEBHOOK_JOBS:
            return Delivery.RETRY, "too many jobs are being looked at"
        self._asked_for.add(key)
        try:
            incident, look = await self.advance(key)
        except StorageError as error:
            return Delivery.RETRY, str(error)
        if look.alerts or (incident and incident.outcome is Outcome.OPEN):
            self._start_following(key)
        if look.problem:
            return Delivery.RETRY, look.problem
        if incident and (incident.outcome is not Outcome.RECOVERED or incident.certainty == FROM_PROMETHEUS):
            return Delivery.RECORDED, f"incident {incident.id}"
        if not look.targets:
            return Delivery.UNKNOWN_JOB, "the responder's Prometheus knows no such job"
        return Delivery.IGNORED, f"it is {look.job.status}, with no new incident" if look.job else "it has ended"

    async def advance(self, key: JobKey) -> tuple[Incident | None, Look]:
        """Gives the incident, if this look was stored in one. Those who ask together share a look."""
        if key not in self._looks:
            self._looks[key] = asyncio.create_task(self._look_and_store(key))
        return await asyncio.shield(self._looks[key])

    async def _look_and_store(self, key: JobKey) -> tuple[Incident | None, Look]:
        try:
            look = await self._poller.look(key)
            last = await self._store.read(partial(incidents.latest, key=key))
            look = incident_updates.without_namesake(last, look)
            may_open = incident_updates.may_open(look, was_paged=key in self._asked_for)
            found = await asyncio.to_thread(incident_updates.changes, last, look, may_open=may_open)
            if self._may_be_abort(key, found, look):
                return last, look
            incident = last if last and last.outcome is Outcome.OPEN else None
            # Incidents are numbered in the order in which they happened.
            new = [change for change in found if not change.incident.id]
            for change in found:
                if change.incident.id:
                    last = incident = await self._save(change, look, last)
            if (look.alerts or key in self._asked_for) and not (last and last.outcome is Outcome.OPEN):
                try:
                    incident = await self._save_missed(key, last, look, may_wait=not new) or incident
                except InputError as error:
                    look = dataclasses.replace(look, problem=str(error))
            for change in new:
                incident = await self._save(change, look, None)
            return incident, look
        finally:
            del self._looks[key]
            self._asked_for.discard(key)

    def _may_be_abort(self, key: JobKey, found: list[incident_updates.Change], look: Look) -> bool:
        since = self._running_since.pop(key, look.time)
        is_early = look.time - since < _RECOVERY_HOLDS_FOR
        if is_early and [change.incident.outcome for change in found] == [Outcome.RECOVERED]:
            self._running_since[key] = since
        return key in self._running_since

    async def _save(self, change: incident_updates.Change, look: Look, before: Incident | None) -> Incident:
        job = look.job if change.has_new_verdict else None
        evidence = await asyncio.to_thread(incidents.evidence_of, job) if job else None
        return await self._write(change.incident, evidence, before)

    async def _save_missed(self, key: JobKey, last: Incident | None, look: Look, may_wait: bool) -> Incident | None:
        """Stores what Prometheus alerted on since `last`, if that is over. Gives the latest that was stored."""
        if look.problem or not look.targets:
            return None
        saved = None
        for page in await self._history.since(key, last.idle_until if last else 0):
            if found := missed.incident_of(key, page, last, look, may_wait=may_wait and bool(look.alerts)):
                incident, named = found
                last = saved = await self._write(incident, incidents.Evidence(None, named), None)
        return saved

    async def _write(self, changed: Incident, evidence: incidents.Evidence | None, before: Incident | None) -> Incident:
        incident = await self._store.write(partial(incidents.save, incident=changed, evidence=evidence))
        self._counters.count_idle(incident, before)
        if before is None or before.outcome != incident.outcome:
            log.info("incident %d of %s is %s: %s", incident.id, incident.title, incident.outcome, incident.summary)
        return incident

    def _start_following(self, key: JobKey) -> None:
        if key not in self._followers:
            self._followers[key] = asyncio.create_task(self._follow(key))

    async def _follow(self, key: JobKey) -> None:
        """Also for as long as the page stays open, since a second stall under it brings no second webhook."""
        say = _once_in_a_row(lambda problem: log.warning("%s: %s", job_title(*key), printable(problem, 600)))
        blind_for, acting = 0.0, None
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(self._interval)
                with self._surviving_errors(key, say):
                    incident, look = await self.advance(key)
                    say(look.problem)
                    is_acting = acting is not None and not acting.done()
                    # A scheduler that hangs must not hold the next look up.
                    if not is_acting:
                        acting = group.create_task(self._act(key, incident, look, say))
                    blind_for = blind_for + self._interval if look.problem else 0
                    may_still_page = look.alerts or 0 < blind_for < incident_updates.OUT_OF_SIGHT_FOR
                    is_open = incident and incident.outcome is Outcome.OPEN
                    if not (may_still_page or is_open or is_acting or self._actor.awaits_restart(key)):
                        del self._followers[key]
                        return

    async def _act(self, key: JobKey, incident: Incident | None, look: Look, say: Callable[[str], None]) -> None:
        with self._surviving_errors(key, say):
            await self._actor.consider(key, incident, look)

    @contextmanager
    def _surviving_errors(self, key: JobKey, say: Callable[[str], None]) -> Iterator[None]:
        """An incident that nobody follows would stay open for ever."""
        try:
            yield
        except StorageError as error:
            say(str(error))
        except Exception:
            log.exception("could not follow %s", job_title(*key))
            self._counters.errors.labels("internal").inc()


def _once_in_a_row(say: Callable[[str], None]) -> Callable[[str], None]:
    last = ""

    def say_if_new(text: str) -> None:
        nonlocal last
        if text and text != last:
            say(text)
        last = text

    return say_if_new
