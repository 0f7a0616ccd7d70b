"""A whole job in sentences. The terminal, the HTML page and `analyze` all use these."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from statistics import median

from nccl_exporter.blame import Reason, Sign, timely_breakdowns
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.wait_graph import Waiting, describe_call
from nccl_exporter.inspection.whole_job import SeenRank, Status, WholeJob
from nccl_exporter.text import rank_ranges

_SHOWN = 6
_STRAGGLER_GAP = 0.15
_DEEDS = {
    Reason.MISMATCH: "made a different call",
    Reason.GPU_NOT_STARTED: "has a GPU that never reached the collective",
    Reason.LEFT_BEHIND: "is left behind in collectives that its peers have completed",
    Reason.HARDWARE: "has a GPU that broke down",
    Reason.COMPUTING: "is busy, with its GPU at work",
    Reason.LATE_START: "has not joined the others",
    Reason.OWN_FAULT: "failed first",
}
_QUIET_HEADLINES = {
    Status.UNKNOWN: "too little of it is in sight to tell how it is",
    Status.PAUSED: "no rank makes progress, and none is known to wait for another",
    Status.STARTING: "no rank has completed an operation yet",
    Status.RUNNING: "it makes progress",
    Status.ENDING: "it was cancelled, preempted or suspended",
    Status.ENDED: "every rank has exited, and none is known to have failed",
}


def headline(job: WholeJob) -> str:
    verdict = job.verdict
    if job.status in _QUIET_HEADLINES:
        return _QUIET_HEADLINES[job.status]
    if job.status is Status.FAILED:
        return f"{job.cause}, " + (f"on {some_ranks(verdict.suspects)}" if verdict.suspects else "with no rank named")
    if len(verdict.suspects) > 1:
        return f"{some_ranks(verdict.suspects)} hold it up"
    if verdict.suspects:
        rank = job.ranks[verdict.suspects[0]]
        return f"rank {rank.detail.rank} on {rank.evidence.node} {_deed(rank, verdict.reason)}"
    if verdict.breakdowns:
        return f"{verdict.breakdowns[0].device} on {verdict.node} {verdict.breakdowns[0].what}"
    disputes = {Reason.MISMATCH: "ranks made different calls", Reason.CYCLE: "ranks wait for each other in a cycle"}
    return f"{disputes.get(verdict.reason, 'ranks wait')}, and none can be named"


def reasons(job: WholeJob) -> Iterator[str]:
    """Why these suspects, or why none."""
    verdict = job.verdict
    for rank in [job.ranks[rank] for rank in verdict.suspects if rank in job.ranks][:_SHOWN]:
        line = rank.detail.line
        # The line of a rank whose host waits is not where it went wrong.
        where = f"; its host waits at {line}" if Sign.WAITING in rank.evidence.signs else f" at {line}"
        shown = where if line and verdict.reason is not Reason.MISMATCH else ""
        yield f"Rank {rank.detail.rank} on {place_of(rank)} {_deed(rank, verdict.reason)}{shown}."
    for side in verdict.sides[:_SHOWN]:
        yield f"{some_ranks(side.ranks).capitalize()} called {describe_call(Waiting(side.call))}."
    for each in verdict.breakdowns[:_SHOWN]:
        yield f"On {verdict.node}, {each.device} {each.what} as the stall began."
    if job.evidence.mixes_worlds:
        yield "Several launches share this name, so no ranks can be compared. Give each its own NCCL_EXPORTER_JOB."
    elif job.status is Status.STALLED and verdict.reason is Reason.NONE:
        yield _why_nobody(job)
    for node, failure in job.logged_failures[:_SHOWN] if job.status in (Status.STALLED, Status.FAILED) else ():
        yield f"The logs on {node} show {failure.cause}."


def _deed(rank: SeenRank, reason: Reason) -> str:
    if (end := rank.evidence.exit) and reason not in _DEEDS:
        return "exited" + ("" if end.code is None else f" with code {end.code}")
    return _DEEDS.get(reason, f"is {rank.detail.state}")


def _why_nobody(job: WholeJob) -> str:
    if job.evidence.unseen:
        return "The rank that holds it up may be one of those out of sight."
    if job.evidence.waiting < len(job.ranks):
        return "Some ranks do not wait, but nothing shows that they hold the others up."
    if any(rank.detail.hides_starts for rank in job.ranks.values()):
        return "Every rank waits alike. On nccl2, PyTorch does not tell a hung GPU from a network fault."
    is_timed = any(rank.signs & {Sign.STARTED, Sign.UNSTARTED} for rank in job.evidence.ranks)
    hint = "" if is_timed else " On NCCL, `nccl-exporter run --timing` would tell a hung GPU from a network fault."
    return "Every rank waits alike." + hint


def place_of(rank: SeenRank) -> str:
    detail, uuid = rank.detail, rank.evidence.gpu_uuid
    known = [detail.pod and f"pod {detail.pod}", detail.pid and f"pid {detail.pid}", uuid]
    return rank.evidence.node + (f" ({', '.join(map(str, filter(None, known)))})" if any(known) else "")


def situation(job: WholeJob) -> Iterator[str]:
    """The time left, the progress, and the count of ranks."""
    if job.stalled_for is not None:
        yield f"Stalled for {duration(job.stalled_for)}. {_time_left(job)}"
    elif job.status in (Status.STARTING, Status.PAUSED):
        yield f"No progress for {duration(min(rank.quiet_for for rank in job.ranks.values()))}."
    if logged := next(
        (part.job for part in job.parts if part.job.step is not None and part.job.step == job.step), None
    ):
        pace = f", at {logged.step_seconds:.3g} s a step" if logged.step_seconds else ""
        yield f"Step {logged.step}{f' of {logged.last_step}' if logged.last_step else ''}{pace}."
    if job.status is Status.RUNNING:
        yield from _pace(job)
    counts = [f"{count:,} {state}" for state, count in job.states.most_common()]
    counts += [f"{job.evidence.unseen:,} out of sight"] * bool(job.evidence.unseen)
    if counts:
        yield f"Ranks: {', '.join(counts)}."


def _time_left(job: WholeJob) -> str:
    if (watchdog := job.watchdog) is None:
        return "No watchdog sees this wait, so it may never end."
    when = f"fires in {duration(watchdog.seconds_left)}" if watchdog.seconds_left > 0 else "is overdue"
    return f"The watchdog {when}{' (timeout assumed)' * watchdog.is_assumed}."


def slowest_rank(job: WholeJob) -> tuple[int, float, float] | None:
    """The rank that waits least for the others, its share of time in communication, and the median share."""
    running = (rank.detail for rank in job.ranks.values() if rank.detail.state is RankState.RUNNING)
    shares = [(each.communication_share, each.rank) for each in running if each.communication_share is not None]
    if job.status is not Status.RUNNING or len(shares) < 2 or job.evidence.mixes_worlds:
        return None
    share, rank = min(shares)
    return rank, share, median(share for share, _ in shares)


def _pace(job: WholeJob) -> Iterator[str]:
    done = [at.completed for rank in job.evidence.ranks for at in (rank.positions or {}).values() if at.completed]
    quiet = min(rank.quiet_for for rank in job.ranks.values())
    yield f"Last progress {duration(quiet)} ago" + (
        f"; its busiest group is at collective {max(done):,}." if done else "."
    )
    if slowest := slowest_rank(job):
        rank, share, usual = slowest
        text = f"Slowest: rank {rank} on {job.ranks[rank].evidence.node}, which waits least for the others"
        aside = " That gap is ordinary." * (usual - share < _STRAGGLER_GAP)
        yield f"{text}: {share:.0%} of its time, against a median of {usual:.0%}.{aside}"
    elif len(job.ranks) > 1:
        yield "Its slowest rank is not known. That takes the probe, and some seconds of training."


def describe_awaited(row: Waiting) -> str:
    return " and ".join([some_ranks(row.awaited)] * bool(row.awaited) + ["ranks out of sight"] * row.awaits_unseen)


def describe_waiting(row: Waiting) -> str:
    whom = f" for {awaited}" if (awaited := describe_awaited(row)) else ""
    return f"{some_ranks(row.ranks)} wait{'s' * (len(row.ranks) == 1)}{whom} in {describe_call(row)}"


def hardware_events(job: WholeJob) -> list[str]:
    """Those near the start of the stall come first."""
    timely = {(node, each) for node, found in timely_breakdowns(job.evidence).items() for each, _ in found}
    events = [
        ((node, each) not in timely, max(part.node.time - each.at, 0), f"{node}: {each.device} {each.what}")
        for part in job.parts
        for node, breakdowns in part.job.evidence.breakdowns.items()
        for each in breakdowns
    ]
    otherwise = ", at another time than the stall" * (job.status is Status.STALLED)
    return [
        f"{text} {duration(age)} ago{otherwise if is_old or not otherwise else ', as the stall began'}"
        for is_old, age, text in sorted(events)
    ]


def out_of_sight(job: WholeJob) -> list[str]:
    unknown = [number for number, rank in job.ranks.items() if rank.detail.state is RankState.UNKNOWN]
    lines = [f"{some_ranks(job.unseen_ranks)}: on no node that answered"] if job.unseen_ranks else []
    lines += [f"{some_ranks(unknown)}: found, but in a state that cannot be told"] if unknown else []
    return lines + by_reason(
        [
            *((each.node, each.reason) for each in job.unseen_nodes),
            *((part.node.node, "set aside, as it holds an earlier attempt") for part in job.earlier_parts),
            *((part.node.node, part.job.blindness) for part in job.parts if part.job.blindness),
            *((part.node.node, spot) for part in job.parts for spot in part.node.blind_spots),
        ]
    )


def by_reason(problems: Iterable[tuple[str, str]]) -> list[str]:
    """One line for all the nodes that have the same problem."""
    nodes = defaultdict(list)
    for node, reason in problems:
        nodes[reason].append(node)
    return [f"{some(names)}: {reason}" for reason, names in nodes.items()]


def some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else "")


def some_ranks(ranks: Collection[int]) -> str:
    spans = rank_ranges(ranks).split(",")
    shown = ",".join(spans[:_SHOWN]) + ",..." * (len(spans) > _SHOWN)
    return f"rank{'s' * (len(ranks) > 1)} {shown}" + (
        f" ({len(ranks):,} in all)" if len(ranks) > 2 * _SHOWN or len(spans) > _SHOWN else ""
    )


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(min(seconds, 1e12)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {rest}s" if minutes else f"{rest} s"
