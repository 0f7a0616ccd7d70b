"""How long a job may go without progress."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from nccl_exporter.state.rank import Rank

_MARGIN = 1.5


class StallPolicy(NamedTuple):
    after: float = 10.0
    cap: float = 60.0

    @property
    def learns(self) -> bool:
        return self.cap > self.after


def _normal(pauses: Iterable[float]) -> float:
    """A pause is normal once it has come twice. A single one may have been a stall that cleared."""
    longest = sorted(pauses, reverse=True)
    return longest[1] if len(longest) > 1 else 0.0


def threshold(policy: StallPolicy, override: float | None, ranks: Sequence[Rank], step_gaps: Sequence[float]) -> float:
    floor = override or policy.after
    if probed := [rank.record for rank in ranks if rank.record]:
        return max(floor, min(policy.cap, _MARGIN * max(_normal(record.pauses) for record in probed)))
    if len(step_gaps) < 2:
        return max(floor, policy.cap)
    # The cap does not bind a log's own rhythm: between two of its lines the daemon is blind.
    return max(floor, min(policy.cap, _MARGIN * _normal(step_gaps)), 2 * median(step_gaps))
