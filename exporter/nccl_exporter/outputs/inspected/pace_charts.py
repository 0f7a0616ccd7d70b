"""Lays out the pictures of a running job's pace: step times, a heat map of own time, and flame graphs."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import NamedTuple

from nccl_exporter.events.pace import Activity, Period, RankPace, Spot
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.pace import Pace
from nccl_exporter.pace.places import spread_over
from nccl_exporter.text import name_ranks, utc

# Own time above the usual rank's, as a share of the step, from which a cell takes the next colour.
HEATS = (0.05, 0.1, 0.2, 0.35)
_MOST_LABELLED = 256
_NARROWEST, _STANDS_OUT = 0.004, 0.05
_Shares = dict[tuple[str, ...], float]


class History(NamedTuple):
    points: str  # in a square of 100
    top: float  # seconds
    best: float | None  # its height in the square
    first: str
    last: str


class Cell(NamedTuple):
    rank: int
    share: float
    heat: int
    is_late: bool


class Row(NamedTuple):
    title: str
    cells: list[Cell]


class Bar(NamedTuple):
    name: str
    depth: int
    left: float
    share: float
    other_share: float  # in the graph that it is compared with
    stands_out: bool


class Flame(NamedTuple):
    title: str
    bars: list[Bar]

    @property
    def rows(self) -> int:
        return max((bar.depth for bar in self.bars), default=0) + 1


class Charts(NamedTuple):
    history: History | None
    rows: list[Row]
    is_dense: bool
    flames: list[Flame]
    heats: tuple[float, ...] = HEATS


def of(job: WholeJob) -> Charts | None:
    pace = job.pace
    if pace is None or not pace.groups:
        return None
    paces = {
        number: measured for group in pace.groups for number in group.ranks if (measured := job.ranks[number].pace)
    }
    history = _history(pace, max((each.history for each in paces.values()), key=len))
    return Charts(history, _rows(pace), len(pace.own_shares) > _MOST_LABELLED, _flames(pace, paces))


def _history(pace: Pace, points: Sequence[tuple[float, float]]) -> History | None:
    if len(points) < 2 or points[-1][0] <= points[0][0]:
        return None
    (first, _), (last, _) = points[0], points[-1]
    # One checkpoint must not flatten all the rest.
    top = min(max(seconds for _, seconds in points), 3 * median_low(seconds for _, seconds in points))
    top = max(top, pace.step_seconds or 0) * 1.1

    def height(seconds: float) -> float:
        return round(100 - 100 * min(seconds / top, 1), 1)

    line = " ".join(f"{100 * (at - first) / (last - first):.1f},{height(seconds)}" for at, seconds in points)
    best = pace.past_step_seconds and height(pace.past_step_seconds)
    return History(line, top, best, utc(first)[11:16], utc(last)[11:16])


def _rows(pace: Pace) -> list[Row]:
    shares, late = pace.own_shares, set(pace.ranks)
    rows: dict[str, list[Cell]] = defaultdict(list)
    usual = median_low(shares.values()) if shares else 0
    others = "Stage not known" if len(pace.groups) > 1 else "All ranks"
    for group in pace.groups:
        cells = [
            Cell(rank, shares[rank], bisect_right(HEATS, shares[rank] - usual), rank in late)
            for rank in group.ranks
            if rank in shares
        ]
        rows[others if group.stage is None else f"Stage {group.stage}"] += cells
    return [Row(title, cells) for title, cells in rows.items() if cells]


def _flames(pace: Pace, paces: dict[int, RankPace]) -> list[Flame]:
    """The late ranks against their peers, or else all ranks against their past."""

    def recent(ranks: Sequence[int]) -> _Shares:
        return _shares(paces[rank].recent for rank in spread_over(ranks))

    if pace.ranks and pace.peers:
        sides = {f"Late: {name_ranks(pace.ranks)}": recent(pace.ranks), "The others": recent(pace.peers)}
    else:
        sides = {"All ranks, now": recent(list(paces))}
        if pace.past_step_seconds:
            sides["At their best"] = _shares(paces[rank].best for rank in spread_over(list(paces)))
    both = list(sides.values())
    return [
        Flame(title, _bars(own, other)) for (title, own), other in zip(sides.items(), both[::-1], strict=True) if own
    ]


def _shares(periods: Iterable[Period[Spot] | None]) -> _Shares:
    """Of the time under each path of calls. A path ends with its activity, where that is more than computing."""
    known = [period for period in periods if period and period.spots]
    shares: _Shares = defaultdict(float)
    for period in known:
        total = max(sum(period.shares), 1)
        for spot, share in zip(period.spots, period.shares, strict=True):
            is_plain = spot.stack and spot.activity in (Activity.OTHER, Activity.CALL)
            path = spot.stack if is_plain else (*spot.stack, f"[{spot.activity.label}]")
            for depth in range(len(path)):
                shares[path[: depth + 1]] += share / total / len(known)
    return shares


def _bars(own: _Shares, other: _Shares) -> list[Bar]:
    bars = []
    free: _Shares = {(): 0}  # where the next child of each path begins
    for path, share in sorted(item for item in own.items() if item[1] >= _NARROWEST):
        left = free[path] = free[path[:-1]]
        free[path[:-1]] += share
        elsewhere = other.get(path, 0)
        bars.append(Bar(path[-1], len(path) - 1, left, share, elsewhere, share - elsewhere >= _STANDS_OUT))
    return bars
