"""Chooses the cause of a job's slowness."""

from functools import cached_property
from statistics import fmean, median

from msgspec.structs import replace

from nccl_exporter.blame import JobEvidence
from nccl_exporter.events.pace import Activity
from nccl_exporter.pace import gauges, trend
from nccl_exporter.pace.answer import Doubt, Pace, Place, Slowness
from nccl_exporter.pace.gauges import Gauge
from nccl_exporter.pace.late import Late, OwnTimes
from nccl_exporter.pace.loaders import as_short_of_data, has_run_short
from nccl_exporter.pace.peers import peer_groups
from nccl_exporter.pace.places import Profiles, with_a_line_of_their_own
from nccl_exporter.pace.syncing import awaiting_their_gpus
from nccl_exporter.pace.trend import LEAST_SLOWDOWN, Periods, Ranks, lost_share, share_of
from nccl_exporter.pace.turns import Turns, turns_in

_SHORTEST_PERIOD = 25.0
_LARGEST_LOSS = 0.95
_USUALLY_AT_WORK = 0.75
# Below this share of each rank's time, collections that take turns are left to the steps that were measured.
_HEAVY_GARBAGE = 0.02


def explain(job: JobEvidence) -> Pace:
    paces = {rank.rank: rank.pace for rank in job.ranks if rank.pace and not rank.exit and not job.mixes_worlds}
    # A rank that sees no optimizer while its peers do has another unit of time.
    sees_steps = any(pace.steps for pace in paces.values())
    measured = {
        rank: Periods(pace, pace.recent, pace.best)
        for rank, pace in sorted(paces.items())
        if pace.recent and bool(pace.steps) == sees_steps
    }
    if not measured:
        return Pace(cause=Slowness.UNKNOWN, doubt=Doubt.TOO_EARLY if paces else Doubt.NOT_MEASURED)
    # The stages of a pipeline differ in their number of calls. The fewest is nearest to a step.
    step = (median if sees_steps else max)([each.recent.step for each in measured.values()])
    ranks = {rank: each for rank, each in measured.items() if each.recent.seconds >= _SHORTEST_PERIOD}
    if 2 * len(ranks) <= len(measured):
        return Pace(cause=Slowness.UNKNOWN, doubt=Doubt.TOO_EARLY, sees_steps=sees_steps, step_seconds=step)
    slowdown = trend.slowdown_since_best(ranks)
    inquiry = _Inquiry(ranks, job.world_size, slowdown or 1)
    found = inquiry.cause_of_growth() if slowdown and slowdown > 1 else inquiry.steady_loss()
    known = {
        "spared": inquiry.spared,
        "syncing": () if inquiry.sees_gpus else awaiting_their_gpus(ranks),
        "data_share": fmean(share_of(each.recent, [Activity.DATA]) for each in ranks.values()),
        "sees_steps": sees_steps,
        "sees_gpus": inquiry.sees_gpus,
        "step_seconds": step,
        "groups": inquiry.groups,
        "own_shares": inquiry.own_shares(),
    }
    if slowdown is None or slowdown == 1:
        return replace(found, **known, lasting_slowdown=slowdown)
    return replace(
        found,
        **known,
        slowdown=slowdown,
        past_step_seconds=step / slowdown,
        since=median(each.pace.at_best_until for each in ranks.values()),
        lasting_slowdown=1 if trend.is_due_to_asides(ranks, slowdown) else slowdown,
    )


class _Inquiry:
    def __init__(self, ranks: Ranks, world_size: int, slowdown: float) -> None:
        """`slowdown` is against the job's past."""
        self._ranks, self._slowdown, self._lost = ranks, slowdown, lost_share(slowdown)
        self._sees_all, self._sees_most = len(ranks) >= world_size, len(ranks) > world_size * 0.75
        paces = {rank: each.pace for rank, each in ranks.items()}
        self.groups = peer_groups(paces, sees_all=self._sees_all)
        on_gpu, timed = any(each.on_gpu for each in paces.values()), all(each.timed for each in paces.values())
        self.sees_gpus = timed or not on_gpu
        usable = [
            each for each in gauges.gauges_for(on_gpu=on_gpu, timed=timed) if slowdown > 1 or not each.needs_growth
        ]
        self._own = {gauge: OwnTimes(ranks, gauge, slowdown) for gauge in usable}
        self._best_gauge = usable[0]
        self.spared: tuple[int, ...] = ()
        # The numbers of calls mean nothing across the stages of a pipeline.
        self._steps_pair_up = all(each.steps or not each.sends for each in paces.values())
        self._known_turns: dict[object, Turns | None] = {}  # by a gauge's `by_step`, which is all that they depend on

    def own_shares(self) -> dict[int, float]:
        return {rank: min(max(level.share, 0), 1) for rank, level in self._own[self._best_gauge].levels.items()}

    def steady_loss(self) -> Pace:
        """Against what a step could take. The losses add up, and the largest gives the cause."""
        if trend.follows_its_input(self._ranks):
            return Pace(cause=Slowness.NONE)
        late, stage = (found and (found[1].loss, found[0]) for found in (self._late_ranks(), self._heavy_stage()))
        # While all wait for one rank, the others' turns cost nothing.
        among_peers = max(filter(None, (late, self._steady_turns())), key=lambda each: each[0], default=None)
        losses = [each for each in (among_peers, stage) if each]
        largest, pace = max(losses, key=lambda each: each[0], default=(0, None))
        if pace is None or largest < lost_share(LEAST_SLOWDOWN):
            return Pace(cause=Slowness.NONE)
        return replace(pace, slowdown=1 / (1 - min(sum(loss for loss, _ in losses), _LARGEST_LOSS)))

    def _steady_turns(self) -> tuple[float, Pace] | None:
        turns = self._turns(self._best_gauge)
        if turns and turns.loss > 3 * turns.error:
            return turns.loss, self._as_turns(turns.loss)
        garbage, levels = self._garbage.share, self._own[self._best_gauge].levels.values()
        if garbage < _HEAVY_GARBAGE or not self.sees_gpus or not levels:
            return None
        waiting = 1 - fmean(level.share for level in levels)
        return min(garbage * (len(self._ranks) - 1), waiting), Pace(cause=Slowness.TURNS, place=self._garbage)

    def cause_of_growth(self) -> Pace:
        if late := self._late_ranks() or self._heavy_stage():
            return late[0]
        gauge, growth = max(((gauge, self._growth(gauge)) for gauge in self._own), key=lambda each: each[1])
        if growth < 0.8 and (turns := self._grown_turns()):
            return turns
        if growth >= 0.6:
            return self._everyone(gauge)
        if place := self._fed_slowly():
            return Pace(cause=Slowness.ALL, place=place)
        doubt = self._doubt_of_communication(growth)
        return Pace(cause=Slowness.UNKNOWN, doubt=doubt) if doubt else self._communication()

    def _late_ranks(self) -> tuple[Pace, Late] | None:
        for gauge, own in self._own.items():
            late = own.late_ranks(self.groups)
            if late and own.is_rough:
                late = late._replace(
                    ranks=with_a_line_of_their_own(self._ranks, late.ranks, late.peers, self._slowdown)
                )
            if late and late.ranks:
                profiles = Profiles(self._ranks, late.ranks, late.peers, self._slowdown)
                # A rank that logs its loss waits for its GPU at a line of its own, and then has nothing queued.
                may_be_a_call = self._slowdown > 1 or not gauge.needs_place
                place = profiles.on_host(late.gap) or (profiles.in_a_call(late.gap) if may_be_a_call else None)
                if place and place.activity is Activity.DATA:
                    return self._short_of_data(late, place)
                if place or not gauge.needs_place:
                    return _accusing(Slowness.RANK, late, place), late
        return None

    def _short_of_data(self, late: Late, place: Place) -> tuple[Pace, Late] | None:
        hidden = as_short_of_data(self._ranks, late)
        if len(late.ranks) + len(hidden) <= len(late.peers) - len(hidden) or not hidden:
            sure = [rank for rank in hidden if has_run_short(self._ranks, rank)]
            both = late._replace(ranks=sorted(late.ranks + sure), peers=sorted(set(late.peers) - set(hidden)))
            return _accusing(Slowness.RANK, both, place), late
        self.spared = tuple(late.ranks)
        if self._slowdown == 1:
            return None
        since_best = Profiles(self._ranks, late.ranks, (), self._slowdown).on_host(late.gap)
        return self._of_all(since_best), late

    def _heavy_stage(self) -> tuple[Pace, Late] | None:
        for gauge, own in self._own.items():
            if self._sees_most and not gauge.needs_place and (late := own.heavy_stage(self.groups)):
                place = Profiles(self._ranks, late.ranks, late.peers, self._slowdown).on_host(late.gap)
                return _accusing(Slowness.RANK if late.stage is None else Slowness.STAGE, late, place), late
        return None

    def _growth(self, gauge: Gauge) -> float:
        """Of the mean own time, over what it would be if that were the whole cause."""
        own = self._own[gauge]
        if not (growths := own.growths()):
            return 0
        growth = fmean(growths.values())
        if gauge.needs_place:
            is_sure = growth > 3 * own.error_of_growth() and self._profiles_of_all.in_a_call(self._lost)
            return growth / self._lost if is_sure else 0
        if len(self.groups) > 1:
            # A pipeline's idle time grows with its work. A GPU's host does not see how much of the time is work.
            at_work = _USUALLY_AT_WORK if gauge.needs_growth else fmean(each.share for each in own.levels.values())
            return growth / self._lost / max(at_work, 0.1)
        return growth / self._lost

    @cached_property
    def _profiles_of_all(self) -> Profiles:
        return Profiles(self._ranks, list(self._ranks), (), self._slowdown)

    def _turns(self, gauge: Gauge) -> Turns | None:
        if self._steps_pair_up and gauge.by_step not in self._known_turns:
            self._known_turns[gauge.by_step] = turns_in([each.recent for each in self._ranks.values()], gauge)
        return self._known_turns.get(gauge.by_step)

    def _grown_turns(self) -> Pace | None:
        garbage = self._garbage
        grown = garbage.share - garbage.usual_share / self._slowdown
        if garbage.share > 2 * garbage.usual_share and grown * min(len(self._ranks), 64) >= self._lost / 2:
            return Pace(cause=Slowness.TURNS, place=garbage)
        for gauge in self._own:
            if (turns := self._turns(gauge)) and turns.loss > 2 * turns.error:
                before = turns_in([each.best for each in self._ranks.values() if each.best], gauge)
                if turns.loss - (max(before.loss, 0) / self._slowdown if before else 0) >= self._lost / 5:
                    return self._as_turns(turns.loss)
        return None

    def _as_turns(self, loss: float) -> Pace:
        on_host = self._turns(gauges.CPU)
        # One collection in a measured step would weigh too much, so the exact total must be enough too.
        if on_host and min(on_host.by_garbage, self._garbage.share * len(self._ranks)) >= loss / 2:
            return Pace(cause=Slowness.TURNS, place=self._garbage)
        # Each rank's share of the delay is small, and may still stand out from its past.
        share = self._lost / len(self._ranks)
        place = self._profiles_of_all.on_host(max(share, 0.05)) if self._slowdown > 1 else None
        return Pace(cause=Slowness.TURNS, place=place)

    @cached_property
    def _garbage(self) -> Place:
        now = fmean(share_of(each.recent, [Activity.GC]) for each in self._ranks.values())
        before = [share_of(each.best, [Activity.GC]) for each in self._ranks.values() if each.best]
        return Place(Activity.GC, "", now, fmean(before) if before and self._slowdown > 1 else now)

    def _everyone(self, gauge: Gauge) -> Pace:
        profiles = self._profiles_of_all
        in_a_call = profiles.in_a_call if gauge.needs_place else profiles.in_a_new_call
        return self._of_all(profiles.on_host(self._lost * 0.6) or in_a_call(self._lost))

    def _of_all(self, place: Place | None) -> Pace:
        if self._sees_most:
            return Pace(cause=Slowness.ALL, place=place)
        return Pace(cause=Slowness.UNKNOWN, doubt=Doubt.OUT_OF_SIGHT, place=place, grown=tuple(self._ranks))

    def _doubt_of_communication(self, growth: float) -> Doubt | None:
        """Every rank in sight waits longer. That is the network's doing only if nothing else can be."""
        if not self._sees_all:
            return Doubt.OUT_OF_SIGHT
        if not self.sees_gpus:
            return Doubt.NO_TIMING
        if len(self._ranks) > 1 and not self._turns(self._best_gauge):
            return Doubt.NO_STEPS
        largest = max(self._own[self._best_gauge].growths().values(), default=1)
        return Doubt.MIXED if growth > 0.35 or largest > max(0.7 * self._lost, 0.1) else None

    def _fed_slowly(self) -> Place | None:
        """A rank that awaits input for the others, such as an RL loop's rollouts, is not at fault."""
        feeders = [
            rank for rank, each in self._ranks.items() if share_of(each.recent, [Activity.FEEDING]) > self._lost / 2
        ]
        place = Profiles(self._ranks, feeders, (), self._slowdown).on_host(self._lost, with_feeding=True)
        return place if place and place.activity is Activity.FEEDING else None

    def _communication(self) -> Pace:
        levels = [level for level in self._own[self._best_gauge].levels.values() if level.before is not None]
        now = min(max(1 - fmean(level.share for level in levels), 0), 1)
        before = min(max(1 - fmean(level.before or 0 for level in levels) * self._slowdown, 0), 1)
        pace = Pace(cause=Slowness.ALL, place=Place(Activity.COMMUNICATION, "", now, before))
        gaps = [each.recent.step / each.recent.calls for each in self._ranks.values() if each.recent.calls]
        if len(self.groups) > 1 or not gaps:
            return pace  # A pipeline's ranks also wait for each other's work.
        return replace(pace, latencies=(before * median(gaps) / self._slowdown, now * median(gaps)))


def _accusing(cause: Slowness, late: Late, place: Place | None) -> Pace:
    return Pace(
        cause=cause,
        ranks=tuple(late.ranks),
        peers=tuple(late.peers),
        place=place,
        stage=late.stage,
        heavier=late.heavier,
    )
