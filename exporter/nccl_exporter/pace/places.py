"""The activity and the line in which some ranks differ from their peers, or from their past."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from nccl_exporter.events.pace import Activity, Period, Spot
from nccl_exporter.pace.answer import Place
from nccl_exporter.pace.gauges import NOT_OWN
from nccl_exporter.pace.trend import Ranks, lost_share

Shares = dict[tuple[Activity, str], float]
_MOST_AVERAGED = 256
_HOST_WORK = tuple(activity for activity in Activity if activity not in NOT_OWN)


def spread_over(ranks: Sequence[int]) -> Sequence[int]:
    """Enough of them for an average."""
    return ranks[:: len(ranks) // _MOST_AVERAGED + 1]


def _mean_shares(periods: Iterable[Period[Spot] | None]) -> Shares:
    known = [period for period in periods if period]
    shares: Shares = defaultdict(float)
    for period in known:
        for spot, share in zip(period.spots, period.shares, strict=True):
            shares[spot.activity, spot.line] += share / len(known)
    return shares


class Profiles:
    def __init__(self, ranks: Ranks, late: Sequence[int], peers: Sequence[int], slowdown: float) -> None:
        """`slowdown` is against the job's past."""
        chosen = [ranks[rank] for rank in spread_over(late)]
        self._now = _mean_shares(each.recent for each in chosen)
        self._before = _mean_shares(each.best for each in chosen) if slowdown > 1 else {}
        self._of_peers = _mean_shares(ranks[rank].recent for rank in spread_over(peers))
        self._unslowed = {key: share / slowdown for key, share in self._before.items()}  # of the present step
        workers = Counter(each.pace.worker_line for each in chosen if each.pace.worker_line)
        self._worker_line = max(workers, key=workers.__getitem__, default="")

    def on_host(self, gap: float, *, with_feeding: bool = False) -> Place | None:
        """Work that is surely the host's own, if it makes up much of `gap`."""
        usual = self._unslowed or self._of_peers
        return self._largest(usual, (*_HOST_WORK, Activity.FEEDING) if with_feeding else _HOST_WORK, gap)

    def in_a_new_call(self, gap: float) -> Place | None:
        """A slower GPU keeps its host longer in the calls where that always waited."""
        usual = {key: 4 * share for key, share in self._unslowed.items()}
        return self._largest_call(usual, gap) if usual else None

    def in_a_call(self, gap: float) -> Place | None:
        """Every host that waits for its GPU is in some call, so it must be one that the peers are not in."""
        return self._largest_call(self._of_peers or self._unslowed, gap)

    def _largest_call(self, usual: Shares, gap: float) -> Place | None:
        place = self._largest(usual, [Activity.CALL], gap, by_line=True)
        return place if place and place.line else None

    def _largest(self, usual: Shares, among: Collection[Activity], gap: float, by_line: bool = False) -> Place | None:
        excess = {key: self._now.get(key, 0) - usual.get(key, 0) for key in {*self._now, *usual} if key[0] in among}
        if not excess or (max(excess.values()) if by_line else sum(excess.values())) < 0.4 * gap:
            return None
        activity = max(among, key=lambda activity: _total(excess, activity))
        extra, line = max(
            ((extra, line) for (each, line), extra in excess.items() if each is activity), default=(0, "")
        )
        if extra < _total(excess, activity) / 4:
            line = ""  # It is spread over many.
        shown = self._of_peers or self._before
        if activity in (Activity.OTHER, Activity.CALL) and line:
            shares = self._now[activity, line], shown.get((activity, line), 0)
        else:
            shares = _total(self._now, activity), _total(shown, activity)
        worker_line = self._worker_line if activity is Activity.DATA else ""
        return Place(activity, line, *shares, is_against_peers=bool(self._of_peers), worker_line=worker_line)


def with_a_line_of_their_own(ranks: Ranks, late: Sequence[int], peers: Sequence[int], slowdown: float) -> list[int]:
    """Those that lose most of the job's lost time at one place, where neither their peers are nor they were."""
    of_peers, least = _mean_shares(ranks[rank].recent for rank in spread_over(peers)), 0.6 * lost_share(slowdown)

    def has_one(rank: int) -> bool:
        now, before = _mean_shares([ranks[rank].recent]), _mean_shares([ranks[rank].best])
        return any(share - max(of_peers[key], before[key] / slowdown) >= least for key, share in now.items())

    return list(filter(has_one, late))


def _total(shares: Shares, activity: Activity) -> float:
    return sum(share for (each, _), share in shares.items() if each is activity)
