"""Makes an incident of a page whose stall or crash was over before the nodes were asked. It has no bundle."""

from nccl_exporter.blame import JobEvidence, Kind, RankEvidence, Status, Verdict
from nccl_exporter.blame.causes import CAUSES
from nccl_exporter.blame.evidence import Exit
from nccl_exporter.blame.kinds import HALTED_STATES, NO_KNOWN_CAUSE
from nccl_exporter.events.base import JobKey
from nccl_exporter.events.hardware import Breakdown
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.ranks import FaultOf, RankState
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.outputs import words
from nccl_exporter.responder import incident_updates
from nccl_exporter.responder.incident_updates import LAST_GASP, LONGEST_UNSEEN, MOST_NAMED, OUTCOMES
from nccl_exporter.responder.job_poller import Look
from nccl_exporter.responder.page_history import LAST_WORDS, PastPage
from nccl_exporter.responder.records import FROM_PROMETHEUS, Incident, Named, Outcome
from nccl_exporter.text import printable

_EVERY_NODE_HEARD = 30.0  # a scrape and a turn of the rules. Until then a victim's error may pass for the cause.
_KINDS = {kind.page_state: kind for kind in Kind if kind.row.label} | {Kind.HARDWARE.row.label: Kind.HARDWARE}


def incident_of(
    key: JobKey, page: PastPage, last: Incident | None, look: Look, *, may_wait: bool
) -> tuple[Incident, list[Named]] | None:
    """None if it is part of `last`, or is not over. With `may_wait`, a later look can still record it."""
    restarted_at = _restarted_at(page, look)
    outcome = _outcome(page, look, has_restarted=restarted_at is not None)
    if outcome is None or (last and _is_part_of(last, page)):
        return None
    if may_wait and not page.is_stall and look.time - page.until < _EVERY_NODE_HEARD:
        return None
    # So that the next look takes the present attempt for a later one.
    until = min(page.until, (restarted_at or look.time) - 0.1)
    verdict, evidence = _verdict(page)
    incident = Incident(
        training_namespace=key.namespace,
        training_job=key.name,
        scheduler_job=incident_updates.scheduler_job(look.job, look.job.parts) if look.job else job_title(*key),
        began=round(min(max(page.began, until - LONGEST_UNSEEN), until), 2),
        opened=round(until, 2),
        idle_until=round(until, 2),
        idle_gpus=page.gpus,
        outcome=outcome,
        cause=str(verdict.stall_cause if page.is_stall else verdict.cause),
        summary=printable(words.headline(verdict, evidence), 600),
        suspect_ranks=verdict.suspects,
        suspect_nodes=tuple(map(printable, verdict.nodes)),
        progress="",
        certainty=FROM_PROMETHEUS,
        exited_ranks=0,
    )
    return incident, _named(page, verdict)


def _restarted_at(page: PastPage, look: Look) -> float | None:
    after = page.began
    if not page.is_stall:
        after = page.until if page.attempt_began is None else max(page.until - LAST_WORDS, page.attempt_began + 1)
    return look.first_start_after(after)


def _outcome(page: PastPage, look: Look, has_restarted: bool) -> Outcome | None:
    job = look.job
    if page.cause == Cause.TERMINATED:
        return None
    if (page.moved_at or 0) > page.until + LAST_GASP:
        return Outcome.RECOVERED if page.is_stall else None
    if has_restarted:
        return Outcome.RESTARTED
    if job is None:
        return Outcome.ENDED if page.is_stall else Outcome.FAILED
    if not page.is_stall or job.status is Status.FAILED:
        return None  # The nodes still know of it.
    if job.stalled_for is not None:
        return Outcome.RECOVERED if look.time - job.stalled_for > page.until else None
    return OUTCOMES.get(job.status)


def _is_part_of(last: Incident, page: PastPage) -> bool:
    if page.began <= last.idle_until:
        return True
    if page.is_stall or last.outcome is Outcome.RECOVERED:
        return False
    if page.attempt_began is None:
        return page.until <= last.idle_until + LAST_GASP
    return page.attempt_began <= last.opened


def _verdict(page: PastPage) -> tuple[Verdict, JobEvidence]:
    """As much of both as the rules' series hold. Rules of another release may use other words."""
    states = {each["state"] for each in page.suspects}
    halted = next((state for state in HALTED_STATES if state in states), None)
    ended = Exit(page.began) if halted is RankState.EXITED else None
    ranks = {
        int(each["rank"]): RankEvidence(rank=int(each["rank"]), node=each["node"], state=halted, exit=ended)
        for each in page.suspects
        if each["rank"].isdecimal()
    }
    breakdowns = tuple(Breakdown(device=each["device"], what=each["what"], at=page.began) for each in page.breakdowns)
    nodes = tuple(sorted({each["node"] for each in page.breakdowns or page.suspects} - {""}))
    suspects, evidence = tuple(sorted(ranks)), JobEvidence(ranks=tuple(ranks.values()))
    if not page.is_stall:
        cause = next((each for each in CAUSES if each == page.cause), Cause.UNKNOWN)
        fault = CAUSES[cause].fault
        return Verdict(status=Status.FAILED, cause=cause, fault=fault, suspects=suspects, nodes=nodes), evidence
    label = Kind.HARDWARE.row.label if breakdowns else min(states, default=page.cause)
    kind = Kind.HALTED if halted else _KINDS.get(label, Kind.NONE)
    is_jobs_fault = {each["fault"] for each in page.suspects} == {FaultOf.JOB}
    verdict = Verdict(
        status=Status.STALLED,
        kind=kind if suspects or kind is not Kind.CYCLE else Kind.NONE,  # The series do not say who is on a cycle.
        stall_cause=halted or kind.row.label or NO_KNOWN_CAUSE,
        fault=FaultOf.JOB if is_jobs_fault else FaultOf.UNKNOWN,
        suspects=suspects,
        nodes=nodes,
        breakdowns=breakdowns,
        broken_node=nodes[0] if breakdowns and nodes else "",
    )
    return verdict, evidence


def _named(page: PastPage, verdict: Verdict) -> list[Named]:
    suspects = page.suspects[:MOST_NAMED]
    has_line = (*HALTED_STATES, Kind.MISMATCH.page_state)
    found = [Named("node", verdict.broken_node, is_hardware=True)]
    found += [Named("line", each["frame"]) for each in suspects if each["state"] in has_line]
    if verdict.may_be_the_nodes_fault:
        for each in suspects:
            found += [Named("node", each["node"]), Named("gpu", each["uuid"], each["node"])]
    return incident_updates.distinct(found)
