"""What one look at a job means for its incident. Nothing here reads a clock or a file."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from nccl_exporter.blame import Sign, Status
from nccl_exporter.blame.causes import TIMEOUTS
from nccl_exporter.blame.failures import current_failures
from nccl_exporter.events.logs import Cause
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.attempts import Part
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs import words
from nccl_exporter.responder.job_poller import Look
from nccl_exporter.responder.records import Incident, Named, Outcome
from nccl_exporter.responder.webhook import STALL_ALERT
from nccl_exporter.text import printable

OUT_OF_SIGHT_FOR = 900.0  # as long as the rules remember a node
LAST_GASP = 60.0  # A rank that gives up moves its counters once more.
LONGEST_UNSEEN = 7 * 86400.0  # Else one node's absurd time would outweigh every other incident in the totals.
MOST_NAMED = 64
OUTCOMES = {
    Status.FAILED: Outcome.FAILED,
    Status.RUNNING: Outcome.RECOVERED,
    Status.ENDING: Outcome.CANCELLED,
    Status.ENDED: Outcome.ENDED,
}


class Change(NamedTuple):
    incident: Incident
    has_new_verdict: bool = False  # so the look's bundle, and what it names, replace those that are stored


def changes(last: Incident | None, look: Look, *, may_open: bool) -> list[Change]:
    """`last` is the job's latest incident. One look can both end it and open the next."""
    job = look.job
    seen = incident_of(job, look) if job and job.status in (Status.STALLED, Status.FAILED) else None
    if last and seen and _is_same_crash(last, seen, look):
        return _crash_seen_again(last, seen)
    if last and seen and seen.outcome is Outcome.OPEN and _is_same_stall(last, seen, look):
        return [_still_stalled(last, seen)]
    found = []
    if last and last.outcome is Outcome.OPEN and (ended := _ended(last, look, seen)):
        last = ended
        found.append(Change(ended))
    if seen and may_open and not (last and seen.outcome is Outcome.FAILED and _is_its_failure(last, seen, look)):
        found.append(Change(seen, has_new_verdict=True))
    return found


def may_open(look: Look, *, was_paged: bool) -> bool:
    """Whether our own Prometheus says so, or the evidence leaves no doubt. A webhook is not believed."""
    if look.job is None:
        return False
    if was_paged and not look.job.is_muted:
        return STALL_ALERT in look.alerts or not look.job.verdict.may_clear
    return look.is_paging or (bool(look.alerts) and look.job.status is Status.FAILED)


def incident_of(job: WholeJob, look: Look) -> Incident:
    """Of a job that is stalled or has failed."""
    cause: str
    if job.stalled_for is None:
        exits = [rank.exit.at for rank in job.evidence.ranks if rank.exit]
        failures = [failure.at for failure in current_failures(job.evidence) if failure.at] + exits
        moves = [rank.last_progress for rank in job.ranks.values() if rank.last_progress]
        until = look.by_our_clock(max(exits or failures)) if failures else look.time
        # Those that time out move their counters as they give up.
        stopped = (min if job.verdict.cause in TIMEOUTS else max)(moves, default=None)
        began = until if stopped is None else min(look.by_our_clock(stopped), until)
        if not job.ranks:
            began = min([began, *(look.by_our_clock(each) for each in _waits_began(job))])
        outcome, cause = Outcome.FAILED, job.verdict.cause
    else:
        began, until, outcome = look.time - job.stalled_for, look.time, Outcome.OPEN
        cause = job.verdict.stall_cause
    began, until = (min(max(each, look.time - LONGEST_UNSEEN), look.time) for each in (began, until))
    return Incident(
        training_namespace=job.key.namespace,
        training_job=job.key.name,
        scheduler_job=scheduler_job(job, job.parts),
        began=round(began, 2),
        opened=round(look.time, 2),
        idle_until=round(until, 2),
        idle_gpus=_gpus_of(job) - job.states[RankState.RUNNING],
        outcome=outcome,
        cause=str(cause),
        summary=printable(words.headline(job.verdict, job.evidence), 600),
        suspect_ranks=job.verdict.suspects,
        suspect_nodes=tuple(map(printable, job.verdict.nodes)),
        progress=_progress(job),
        certainty=job.verdict.certainty,
        exited_ranks=job.states[RankState.EXITED],
    )


def _waits_began(job: WholeJob) -> list[float]:
    """By the logs: each timeout says how long it waited."""
    return [each.timed_out_at - each.waited for each in current_failures(job.evidence) if each.timed_out_at]


def _gpus_of(job: WholeJob) -> int:
    """Those that were seen, and as many again for each node that did not answer. A world's size is only a claim."""
    if not job.ranks:
        logged = (rank for each in current_failures(job.evidence) for rank in each.timed_out_ranks)
        return len({*logged, *job.verdict.suspects})
    on_unseen_nodes = len(job.unseen_nodes) * max(len(part.ranks) for part in job.parts)
    return len(job.ranks) + min(job.evidence.unseen, on_unseen_nodes)


def _progress(job: WholeJob) -> str:
    """It differs once any group has moved. Empty if nothing tells."""
    furthest: Counter[str] = Counter()
    for rank in job.evidence.ranks:
        for group, at in (rank.positions or {}).items():
            furthest[group] = max(furthest[group], at.completed or 0)
    return f"{job.step} {furthest.total() if furthest else None}" if furthest or job.step is not None else ""


def named_by(job: WholeJob) -> list[Named]:
    verdict = job.verdict
    suspects = job.evidence.select(verdict.suspects)[:MOST_NAMED]
    if verdict.sides:
        odd = [side for side in verdict.sides if not set(side.ranks).isdisjoint(verdict.suspects)]
        lines = [side.call.line for side in odd or verdict.sides]
    else:
        lines = [rank.line for rank in suspects if Sign.WAITING not in rank.signs]
    found = [Named("line", line) for line in lines[:MOST_NAMED]]
    found += [Named("node", verdict.broken_node, is_hardware=True)]
    found += [Named("gpu", each.gpu_uuid, verdict.broken_node, True) for each in verdict.breakdowns[:MOST_NAMED]]
    if verdict.may_be_the_nodes_fault:
        for rank in suspects:
            found += [Named("node", rank.node), Named("gpu", rank.gpu_uuid, rank.node)]
    if verdict.status is Status.STALLED and job.evidence.unseen and not verdict.names_something:
        found += [Named("lost_node", each.node) for each in job.unseen_nodes[:MOST_NAMED]]
    return distinct(found)


def distinct(found: list[Named]) -> list[Named]:
    """The first of each name, as it is stored."""
    firsts = {(each.kind, each.name): each for each in reversed(found) if each.name}
    return [each._replace(name=printable(each.name, 400), node=printable(each.node)) for each in firsts.values()]


def without_namesake(last: Incident | None, look: Look) -> Look:
    """The look, less another job that took the name of one that hangs. By name alone that would be a restart."""
    job = look.job
    if not (job and last and last.outcome is Outcome.OPEN) or scheduler_job(job, job.parts) == last.scheduler_job:
        return look
    own = [part for part in job.earlier_parts if scheduler_job(job, [part]) == last.scheduler_job]
    if all(rank.exit for part in own for rank in part.ranks):
        return look
    return dataclasses.replace(look, job=WholeJob(replace(job.bundle, nodes=tuple(part.node for part in own))))


def scheduler_job(job: WholeJob, parts: Iterable[Part]) -> str:
    held = (rank.allocation for part in parts for rank in part.ranks)
    names = Counter(
        f"Slurm job {each.slurm_job}" if each.slurm_job else f"{job.key.namespace}/{each.workload}"
        for each in held
        if each and (each.slurm_job or each.workload) and not each.is_shared
    )
    return printable(names.most_common(1)[0][0] if names else job.title, 400)


def _restarted_at(last: Incident, look: Look) -> float | None:
    return look.first_start_after(last.opened)


def _is_same_crash(last: Incident, seen: Incident, look: Look) -> bool:
    """The first look can come while other ranks still run, and before the log says why."""
    if last.outcome is not Outcome.FAILED or last.idle_until >= last.opened:  # It was seen to stall.
        return False
    if seen.outcome is Outcome.FAILED:
        return _is_its_failure(last, seen, look)
    return seen.began <= last.idle_until + LAST_GASP and _restarted_at(last, look) is None


def _crash_seen_again(last: Incident, seen: Incident) -> list[Change]:
    if (seen.certainty, seen.cause != Cause.UNKNOWN) > (last.certainty, last.cause != Cause.UNKNOWN):
        return [Change(with_verdict_of(seen, last), has_new_verdict=True)]
    return [_still_stalled(last, seen)] if seen.outcome is Outcome.OPEN else []


def _is_same_stall(last: Incident, seen: Incident, look: Look) -> bool:
    # A daemon that was restarted may date a stall from its own start, so then the job's progress is compared.
    starts = look.job.evidence.watched_since.values() if look.job else ()
    may_be_misdated = last.outcome is not Outcome.RECOVERED and any(look.by_our_clock(at) > last.began for at in starts)
    has_not_moved = seen.began <= last.idle_until or (may_be_misdated and seen.progress == last.progress != "")
    return has_not_moved and _restarted_at(last, look) is None


def _is_its_failure(last: Incident, seen: Incident, look: Look) -> bool:
    if last.outcome is Outcome.RECOVERED or _restarted_at(last, look) is not None:
        return False
    # With no rank in sight, nothing shows whether the job was started again.
    return bool(look.job and look.job.ranks) or seen.idle_until <= last.idle_until + LAST_GASP


def _still_stalled(last: Incident, seen: Incident) -> Change:
    # Once a job is being ended, its ranks exit in an order that means nothing.
    if seen.certainty > last.certainty and seen.exited_ranks <= last.exited_ranks:
        return Change(with_verdict_of(seen, last), has_new_verdict=True)
    idle_gpus = max(last.idle_gpus, seen.idle_gpus)
    return Change(replace(last, idle_until=seen.idle_until, idle_gpus=idle_gpus, outcome=Outcome.OPEN))


def with_verdict_of(seen: Incident, last: Incident) -> Incident:
    return replace(seen, id=last.id, began=min(last.began, seen.began), opened=last.opened)


def _ended(last: Incident, look: Look, seen: Incident | None) -> Incident | None:
    """The incident as it ended, or None if it goes on. Time out of sight is idle only if the evidence shows it."""
    job = look.job
    if _restarted_at(last, look) is not None:
        return replace(last, outcome=Outcome.RESTARTED)
    if seen and seen.outcome is Outcome.FAILED:
        never_moved = seen.began <= last.idle_until or seen.idle_until <= last.idle_until + LAST_GASP
        until = max(seen.idle_until, last.idle_until) if never_moved else last.idle_until
        return replace(last, outcome=Outcome.FAILED, idle_until=until)
    if seen:
        return replace(last, outcome=Outcome.RECOVERED)  # and stalled again
    if job and job.status in OUTCOMES:
        return replace(last, outcome=OUTCOMES[job.status])
    if look.targets and not job and not look.problem:
        return replace(last, outcome=Outcome.ENDED)
    return replace(last, outcome=Outcome.LOST_SIGHT) if look.time - last.idle_until > OUT_OF_SIGHT_FOR else None
