"""Keeps the view of a job's logs, at a cost that one huge log cannot make the other jobs pay."""

from heapq import nsmallest
from itertools import islice

from msgspec.structs import replace

from nccl_exporter import limits
from nccl_exporter.blame.evidence import LoggedFailure
from nccl_exporter.events.logs import Fault
from nccl_exporter.events.positions import Position
from nccl_exporter.live.snapshot import LogView
from nccl_exporter.postmortem.account import account_of_log
from nccl_exporter.state.job import Job
from nccl_exporter.state.job_log import JobLog

# Judging costs about 20 microseconds a rank, so this keeps it to a few percent of the time.
_RANKS_JUDGED_PER_SECOND = 2000
_LINKS_SHOWN = 4
_LONGEST_TIMEOUT = 86400.0


class LogWatch:
    def __init__(self, node: str) -> None:
        self._node, self._view = node, LogView()
        self._failure: LoggedFailure | None = None
        self._listed: object = None
        self._judged: object = None
        self._judge_at = float("-inf")
        self._events = 0

    def view(self, job: Job, now: float) -> LogView:
        if job.log_events == self._events and self._listed == self._judged:
            return self._view
        log, self._events = job.log, job.log_events
        # A step matters only when it shows that a failure was survived.
        version = job.log_changes, tuple(episode.resumed for episode in log.latest_episodes()), len(log.ranks())
        if version != self._judged and now >= self._judge_at:
            self._failure, self._judged, self._listed = _failure_in(log, self._node), version, None
            self._judge_at = now + len(log.ranks()) // _RANKS_JUDGED_PER_SECOND
        if version != self._listed:
            self._view, self._listed = _log_view(log, self._failure, {rank.number for rank in job.ranks()}), version
        return self._view


def _failure_in(log: JobLog, node: str) -> LoggedFailure | None:
    logs, _, verdict = account_of_log(log, whole_job=False)
    if not verdict.failed:
        return None
    # The first error may be among those that were cut.
    suspects = () if log.is_cut else verdict.suspects[: limits.LISTED_RANKS // 4]
    timeouts = logs.failure.timeouts
    return LoggedFailure(
        node=node,
        cause=verdict.cause,
        timed_out_ranks=tuple(
            nsmallest(limits.LISTED_RANKS, {each.rank for each in timeouts if each.rank is not None})
        ),
        waited=min(max((each.event.timeout_ms or 0 for each in timeouts), default=0) / 1000, _LONGEST_TIMEOUT),
        suspects=suspects,
        is_symptom=logs.has_only_symptoms,
    )


def _log_view(log: JobLog, failure: LoggedFailure | None, in_sight: set[int]) -> LogView:
    suspects = failure.suspects if failure else ()
    counts, exit_codes = log.timeout_counts(), log.exit_codes()
    # The ranks that came first, so that no count ever moves from one series to another.
    listed = {*islice(log.ranks(), limits.LISTED_RANKS), *in_sight}
    shown = listed | {*suspects, *nsmallest(limits.LISTED_RANKS // 4, exit_codes)}
    timeouts: dict[int | None, int] = {rank: counts[rank] for rank in listed if rank in counts}
    if others := sum(counts.values()) - sum(timeouts.values()):
        timeouts[None] = others
    counters = (each for each in log.seqnums() if each.rank in listed)
    faults = (seen.event for episode in log.latest_episodes() for seen in episode.faults.values())
    links = dict.fromkeys(fault.link for fault in faults if isinstance(fault, Fault) and fault.link)
    return LogView(
        ranks=frozenset(rank for rank in listed if rank in log.ranks()),
        world_size=log.world_size,
        timeouts=timeouts,
        positions={
            (each.rank, each.group or ""): Position(each.last_enqueued, each.last_completed)
            for each in islice(counters, limits.LISTED_RANKS)
            if each.rank is not None
        },
        exit_codes={rank: code for rank, code in exit_codes.items() if rank in shown},
        last_timeout_at=log.last_timeout_at,
        failed_at=log.last_failure_at,
        failure=failure and replace(failure, at=log.last_failure_at, timed_out_at=log.last_timeout_at),
        failed_links=tuple(links)[:_LINKS_SHOWN],
    )
