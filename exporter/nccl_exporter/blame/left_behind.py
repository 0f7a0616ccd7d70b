"""A rank that still holds collectives which its peers have completed: its GPU has failed, or no longer answers."""

from nccl_exporter.blame.evidence import JobEvidence, RankEvidence, Sign
from nccl_exporter.blame.suspicion import Suspicion

# A network fault can leave ranks one collective apart.
LEAST_HELD = 2
# Peers go on for up to a step. A rank that fell quiet much earlier than they did was seen at another time.
_SAME_STALL = 60.0


def completed_by_any(job: JobEvidence) -> dict[str, int]:
    """For each group, the highest collective that a member has completed."""
    highest: dict[str, int] = {}
    for rank in job.ranks:
        for group, position in (rank.positions or {}).items():
            highest[group] = max(position.completed or 0, highest.get(group, 0))
    return highest


def uncounted(rank: RankEvidence) -> dict[str, int]:
    """Where an unwatched rank's counters show enough collectives unfinished, the last of those in each group."""
    positions = rank.positions or {}
    spans = {
        wait.group: (wait.seq, positions[wait.group].enqueued or 0)
        for wait in rank.waits
        if wait.group is not None and wait.group in positions and wait.seq is not None
    }
    count = sum(last - first + 1 for first, last in spans.values())
    is_plain = Sign.UNWATCHED in rank.signs and len(spans) == len(rank.waits)
    return {group: last for group, (_, last) in spans.items()} if is_plain and count >= LEAST_HELD else {}


def left_behind(job: JobEvidence) -> Suspicion | None:
    completed = completed_by_any(job)
    latest = max((rank.quiet_since or 0 for rank in job.ranks), default=0)
    named = {
        rank.rank
        for rank in job.ranks
        if sum(seq <= completed.get(group, 0) for group, seq in rank.held) >= LEAST_HELD
        and (rank.quiet_since or 0) >= latest - _SAME_STALL
    }
    # Views of a healthy job that were taken moments apart leave many ranks behind, and none stalled.
    if len(named) > max(1, sum(Sign.WAITING in rank.signs and rank.rank not in named for rank in job.ranks) // 3):
        named = set()
    if not job.unseen and job.waiting == len(job.ranks):
        # Counters do not tell which operations synchronise, and a victim's watchdog can block too. But a rank whose
        # every operation is over for its peers waits for nobody.
        named |= {
            rank.rank
            for rank in job.ranks
            if (lasts := uncounted(rank)) and all(last <= completed[group] for group, last in lasts.items())
        }
    has_victim = any(Sign.WAITING in rank.signs and rank.rank not in named for rank in job.ranks)
    return Suspicion(suspects=tuple(named)) if named and has_victim else None
