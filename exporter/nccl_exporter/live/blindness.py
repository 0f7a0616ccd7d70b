"""Why a hang of a running job would not be seen from this node."""

from collections.abc import Sequence

from nccl_exporter.events.ranks import Proof
from nccl_exporter.live.snapshot import Blindness
from nccl_exporter.state.job import Job
from nccl_exporter.state.rank import Rank

_FIRST_STEP_WITHIN = 15.0  # A job that is quicker than this is never called blind.
_LOG_IS_LIVE = 300.0


def blindness(job: Job, ranks: Sequence[Rank], now: float, *, has_stacks: bool) -> Blindness | None:
    live = [rank for rank in ranks if not rank.ended and rank.process.proof > Proof.LAUNCHED]
    stepped = job.training.moved_at
    if job.unnumbered and not live:
        return Blindness.NO_RANK_NUMBERS
    if not ranks:
        is_over = job.log.finished or job.log.has_failed
        return Blindness.NO_RANKS if stepped is not None and now - stepped < _LOG_IS_LIVE and not is_over else None
    if not live or any(map(_is_probed, live)) or now - max(rank.started.mono for rank in live) < _FIRST_STEP_WITHIN:
        return None
    if stepped is None or stepped < min(rank.started.mono for rank in live):
        has_log = job.log_pod or any(rank.process.logs or rank.process.pod_uid for rank in live)
        return Blindness.NO_STEPS if has_log else Blindness.NO_LOG
    return None if has_stacks else Blindness.NO_STACKS


def _is_probed(rank: Rank) -> bool:
    return rank.record is not None or (rank.process.has_probe and rank.last_record is None)
