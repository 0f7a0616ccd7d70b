"""What `inspect` says of a whole job beside its verdict: time, pace, waits, hardware, and what is out of sight."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median

from nccl_exporter.blame import Status
from nccl_exporter.blame.hardware import timely_breakdowns
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.wait_graph import Waiting
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs import pace_words, words
from nccl_exporter.pace import Doubt
from nccl_exporter.text import name_ranks, utc

NEEDS_TOKEN = (
    "stacks are shown only with the daemon's token; ask as its user or as an administrator, or pass --token-file"
)
_SHOWN = 6


def headline(job: WholeJob) -> str:
    """The verdict, or for a running job its slowness."""
    return pace_words.headline(job.pace) if job.pace and job.pace.is_slow else words.headline(job.verdict, job.evidence)


def reasons(job: WholeJob) -> Iterator[str]:
    if job.pace:
        yield from pace_words.sentences(job.pace, job.evidence)
    yield from words.reasons(job.verdict, job.evidence)


def situation(job: WholeJob, *, is_read_later: bool = False) -> Iterator[str]:
    """The time left, the progress, the count of ranks, and the job's settings."""
    if job.stalled_for is not None and is_read_later:
        yield f"Stalled since {utc(job.bundle.time - job.stalled_for)} UTC. {_deadline(job)}"
    elif job.stalled_for is not None:
        yield f"Stalled for {duration(job.stalled_for)}. {_time_left(job)}"
    elif job.status in (Status.STARTING, Status.PAUSED):
        yield f"No progress for {duration(min(map(job.quiet_for, job.ranks.values())))}."
    if logged := next(
        (part.job for part in job.parts if part.job.step is not None and part.job.step == job.step), None
    ):
        pace = f", at {logged.step_seconds:.3g} s a step" if logged.step_seconds else ""
        yield f"Step {logged.step}{f' of {logged.last_step}' if logged.last_step else ''}{pace}."
    if job.status is Status.RUNNING:
        yield from _progress(job)
    counts = [f"{count:,} {state}" for state, count in job.states.most_common()]
    if job.evidence.unseen:
        counts.append(f"{job.evidence.unseen:,} out of sight")
    if counts:
        yield f"Ranks: {', '.join(counts)}."
    if job.threshold is not None:
        yield words.describe_threshold(job.threshold, is_muted=job.is_muted)
    yield from sorted({f"{problem}." for part in job.parts for problem in part.job.bad_settings})[:_SHOWN]


def _time_left(job: WholeJob) -> str:
    if (watchdog := job.watchdog) is None:
        return words.NO_WATCHDOG
    when = f"fires in {duration(watchdog.seconds_left)}" if watchdog.seconds_left > 0 else "is overdue"
    return f"The watchdog {when}{' (timeout assumed)' if watchdog.is_assumed else ''}."


def _deadline(job: WholeJob) -> str:
    if (watchdog := job.watchdog) is None:
        return words.NO_WATCHDOG
    when = utc(job.bundle.time + watchdog.seconds_left)
    return f"The watchdog's time is {when} UTC{' (timeout assumed)' if watchdog.is_assumed else ''}."


def slowest_rank(job: WholeJob) -> tuple[int, float, float] | None:
    """The rank that waits least for the others, its share of time in communication, and the median share."""
    running = (rank for rank in job.ranks.values() if rank.state is RankState.RUNNING)
    shares = [(each.communication_share, each.rank) for each in running if each.communication_share is not None]
    if job.status is not Status.RUNNING or len(shares) < 2 or job.evidence.mixes_worlds:
        return None
    share, rank = min(shares)
    return rank, share, median(share for share, _ in shares)


def _progress(job: WholeJob) -> Iterator[str]:
    done = [at.completed for rank in job.evidence.ranks for at in (rank.positions or {}).values() if at.completed]
    quiet = min(map(job.quiet_for, job.ranks.values()))
    yield f"Last progress {duration(quiet)} ago" + (
        f"; its busiest group is at collective {max(done):,}." if done else "."
    )
    # Without profiles, this is all that there is to go by.
    if job.pace and job.pace.doubt is Doubt.NOT_MEASURED and (slowest := slowest_rank(job)):
        rank, share, usual = slowest
        text = f"Rank {rank} on {job.ranks[rank].node} waits least for the others"
        yield f"{text}: {share:.0%} of its time, against a median of {usual:.0%}."


def describe_awaited(row: Waiting) -> str:
    parts = [name_ranks(row.awaited)] if row.awaited else []
    if row.awaits_unseen:
        parts.append("ranks out of sight")
    return " and ".join(parts)


def describe_waiting(row: Waiting) -> str:
    whom = f" for {awaited}" if (awaited := describe_awaited(row)) else ""
    verb = "waits" if len(row.ranks) == 1 else "wait"
    return f"{name_ranks(row.ranks)} {verb}{whom} in {words.describe_call(row.call, row.folded)}"


def hardware_events(job: WholeJob) -> list[str]:
    """Each breakdown on the job's nodes, with its age. Those near the start of the stall come first."""
    timely = {(node, each) for node, found in timely_breakdowns(job.evidence).items() for each, _ in found}
    events = [
        ((node, each) not in timely, max(part.node.time - each.at, 0), f"{node}: {words.describe_breakdown(each)}")
        for part in job.parts
        for node, breakdowns in part.job.evidence.breakdowns.items()
        for each in breakdowns
    ]
    lines = []
    for is_old, age, text in sorted(events):
        when = ", at another time than the stall" if is_old else ", as the stall began"
        lines.append(f"{text} {duration(age)} ago{when if job.status is Status.STALLED else ''}")
    return lines


def out_of_sight(job: WholeJob) -> list[str]:
    unknown = [number for number, rank in job.ranks.items() if rank.state is RankState.UNKNOWN]
    lines = [f"{name_ranks(job.unseen_ranks)}: on no node that answered"] if job.unseen_ranks else []
    lines += [f"{name_ranks(unknown)}: found, but in a state that cannot be told"] if unknown else []
    return lines + by_reason(
        [
            *((each.node, each.reason) for each in job.unseen_nodes),
            *((part.node.node, "set aside, as it holds an earlier attempt") for part in job.earlier_parts),
            *((part.node.node, part.job.blindness) for part in job.parts if part.job.blindness),
            *((part.node.node, NEEDS_TOKEN) for part in job.parts if part.node.is_limited and part.ranks),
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


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(min(seconds, 1e12)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {rest}s" if minutes else f"{rest} s"
