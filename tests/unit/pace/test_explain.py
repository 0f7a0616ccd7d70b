"""From a simulated timeline, through the probe's sampling, to the cause and its words."""

import random

import pytest
from msgspec.structs import replace

from lab.simulation import pace as simulated
from lab.simulation.pace import (
    AUGMENT,
    COLLECT,
    COMPILE,
    COMPUTE,
    EVALUATE,
    LOAD,
    NETWORK,
    ON_GPU,
    ROLLOUTS,
    SAVE,
    in_turn,
    slowed,
)
from nccl_exporter.events.pace import GpuFigures
from nccl_exporter.outputs import pace_words
from nccl_exporter.pace import Doubt, explain

EVERY_RANK = range(4)
UNTIMED, TIMED = {"on_gpu": True}, {"on_gpu": True, "timed": True}


def after(job, seconds=220, **options):
    return simulated.evidence(job, seconds, **options)


def said(evidence):
    pace = explain(evidence)
    return pace.cause, pace.ranks, pace.place and pace.place.activity.label, pace.frame


def words(evidence):
    return " ".join(pace_words.sentences(explain(evidence), evidence))


def only(evidence, *ranks):
    return replace(evidence, ranks=tuple(evidence.ranks[rank] for rank in ranks))


CAUSES = {
    "a line": (AUGMENT, [2], {}, ("rank", (2,), "other", "data.py:12 in augment")),
    "a loader": (LOAD, [2], {}, ("rank", (2,), "data", "train.py:84 in main")),
    "two ranks": (LOAD, [0, 3], {}, ("rank", (0, 3), "data", "train.py:84 in main")),
    "one rank's garbage": (COLLECT, [1], {}, ("rank", (1,), "gc", None)),
    "a rank in a stage": (AUGMENT, [3], {"stages": 2}, ("rank", (3,), "other", "data.py:12 in augment")),
    "a stage": (AUGMENT, [2, 3], {"stages": 2}, ("stage", (2, 3), "other", "data.py:12 in augment")),
    "garbage in turn": (COLLECT, in_turn(), {}, ("turns", (), "gc", None)),
    "uneven batches": (AUGMENT, in_turn(), {}, ("turns", (), "other", "data.py:12 in augment")),
    "everyone's data": (LOAD, EVERY_RANK, {}, ("all", (), "data", "train.py:84 in main")),
    "everyone's line": (AUGMENT, EVERY_RANK, {}, ("all", (), "other", "data.py:12 in augment")),
}


@pytest.mark.parametrize("platform", [{}, UNTIMED, TIMED, {"has_optimizer": False}], ids=str)
@pytest.mark.parametrize("name", CAUSES)
def test_a_late_host_is_explained_two_minutes_after_the_onset(name, platform):
    spot, late, layout, expected = CAUSES[name]
    usual = ON_GPU if platform.get("on_gpu") else COMPUTE
    evidence = after(slowed(spot, 0.6, late, usual=usual), **platform, **layout)
    assert said(evidence) == expected
    pace = explain(evidence)
    assert pace.slowdown == pace.lasting_slowdown == pytest.approx(1.6, rel=0.05)
    assert pace.since == pytest.approx(simulated.WALL_AHEAD + 100, abs=10)


@pytest.mark.parametrize(
    ("spot", "late", "expected"),
    [
        (ON_GPU, [1], ("rank", (1,), None, None)),
        (ON_GPU, in_turn(), ("turns", (), None, None)),
        (ON_GPU, EVERY_RANK, ("all", (), None, None)),
        (NETWORK, EVERY_RANK, ("all", (), "communication", None)),
    ],
)
def test_a_gpu_or_the_network_is_told_only_with_timing(spot, late, expected):
    job = slowed(spot, 0.3, late, usual=ON_GPU)
    assert said(after(job, **TIMED)) == expected
    untimed = after(job, **UNTIMED)
    assert said(untimed) == ("unknown", (), None, None)
    assert explain(untimed).slowdown == pytest.approx(1.3, rel=0.05)
    assert "run --timing" in words(untimed)


def test_a_slow_gpu_is_shown_beside_its_peers():
    def with_gpu(rank):
        figures = {"megahertz": 1110, "throttled": ("hw_thermal",)} if rank.rank == 1 else {"megahertz": 1980}
        return replace(rank, pace=replace(rank.pace, gpu=GpuFigures(**figures, nvlinks_up=18)))

    evidence = after(slowed(ON_GPU, 0.3, [1], usual=ON_GPU), **TIMED)
    assert (
        "The GPU of rank 1: 1,110 MHz (peers 1,980 MHz), 18 NVLinks (peers 18 NVLinks), throttled by hw_thermal "
        "(0 of 3 peers are). First to try: check that GPU's cooling"
    ) in words(replace(evidence, ranks=tuple(map(with_gpu, evidence.ranks))))


def test_the_words_give_the_loss_the_rank_and_what_to_try():
    evidence = after(slowed(LOAD, 0.3, [2]), jitter=0)
    assert pace_words.headline(explain(evidence)) == "steps take 30% longer since 08:01 UTC (0.402 s to 0.522 s)"
    assert words(evidence) == (
        "Rank 2 on node-1 holds the others up: it waits for its DataLoader 24% of the time, against 1% for its peers, "
        "at train.py:84 in main. First to try: give the DataLoader more workers, and check the storage that it reads."
    )


def test_a_line_that_always_filled_the_step_is_said_to_take_longer():
    said = words(after(slowed(COMPUTE, 0.3, EVERY_RANK), jitter=0))
    assert "they are in model.py:31 in forward 99% of the time, and for 30% longer than before." in said


@pytest.mark.parametrize(
    ("late", "stages", "cause", "slowdown"),
    [([2], 1, "rank", 1.5), ([2, 3], 2, "stage", 1.2), (in_turn(), 1, "turns", 1.33), ((), 1, "none", 1)],
)
def test_a_job_that_was_always_slow_is_compared_with_what_it_could_be(late, stages, cause, slowdown):
    pace = explain(after(slowed(COMPUTE, 0.5, late, onset=0), stages=stages))
    assert (pace.cause, pace.past_step_seconds, pace.lasting_slowdown) == (cause, None, 1)
    assert pace.slowdown == pytest.approx(slowdown, rel=0.1)


@pytest.mark.parametrize("spot", [SAVE, EVALUATE, COMPILE, ROLLOUTS], ids=lambda spot: spot[0])
@pytest.mark.parametrize(("every", "seconds"), [(400, 150), (60, 10), (5, 1)])
def test_checkpoints_evaluation_compiling_and_rollouts_never_make_a_warning(spot, every, seconds):
    def job(rank, step, now):
        return [(spot, seconds * (rank == 0 and step >= 400 and step % every == 0)), (COMPUTE, 0.4)]

    for moment in (200, 260, 330, 400):
        assert explain(after(job, moment)).lasting_slowdown == 1, moment


@pytest.mark.parametrize("rare", range(310, 322))
def test_a_rare_collection_does_not_explain_uneven_batches(rare):
    uneven = slowed(AUGMENT, 0.2, in_turn())
    evidence = after(
        lambda rank, step, now: [*uneven(rank, step, now), (COLLECT, 0.9 * (step == rare + 90 and rank == 0))]
    )
    assert said(evidence)[:3] == ("turns", (), "other")


def test_one_long_step_is_no_slowdown_whatever_held_it_up():
    evidence = after(lambda rank, step, now: [(AUGMENT, 40 * (step == 400)), (COMPUTE, 0.4)], 230)
    assert (explain(evidence).cause, explain(evidence).slowdown) == ("none", 1)


def test_a_slowdown_that_has_ended_is_forgotten():
    late = slowed(LOAD, 0.5, [2])
    assert said(after(lambda rank, step, now: late(rank, step, now * (now < 250)), 340)) == ("none", (), None, None)


def test_a_server_is_not_slow_when_fewer_requests_come():
    def job(rank, step, now):
        return [(ROLLOUTS, (0.1 if now < 100 else 1) * (rank == 0)), (COMPUTE, 0.1)]

    evidence = after(job, has_optimizer=False)
    assert said(evidence) == ("none", (), None, None)
    assert "No optimizer is seen to step" in words(evidence)


def test_a_node_that_sees_only_victims_or_only_late_ranks_names_nobody():
    evidence = after(slowed(LOAD, 0.4, [2, 3]))
    victims, late = explain(only(evidence, 0, 1)), explain(only(evidence, 2, 3))
    assert (victims.doubt, victims.ranks, victims.grown) == (Doubt.OUT_OF_SIGHT, (), ())
    assert (late.doubt, late.ranks, late.grown) == (Doubt.OUT_OF_SIGHT, (), (2, 3))
    assert victims.lasting_slowdown == pytest.approx(1.4, rel=0.05)


def test_what_is_not_measured_never_looks_like_health():
    young = after(slowed(LOAD, 0, ()), 3)
    bare = replace(young, ranks=tuple(replace(rank, pace=None) for rank in young.ranks))
    assert (explain(young).cause, explain(young).doubt) == ("unknown", Doubt.TOO_EARLY)
    assert (explain(bare).cause, explain(bare).doubt) == ("unknown", Doubt.NOT_MEASURED)


@pytest.mark.parametrize("seed", range(60))
def test_ranks_that_are_late_by_chance_are_never_named(seed):
    chance = random.Random(seed)
    ranks, step = chance.choice((2, 4, 8)), chance.choice((0.1, 1, 8, 30))
    platform = chance.choice(({}, UNTIMED, TIMED))
    usual = ON_GPU if platform else COMPUTE
    spot, onset = chance.choice((usual, LOAD, COLLECT)), chance.choice((0, 100 + 20 * step))
    late = lambda number: [random.Random(f"{seed} {number}").randrange(ranks)]  # noqa: E731
    job = slowed(spot, chance.uniform(0, 1), late, step=step, onset=onset, usual=usual)
    seconds = onset + chance.uniform(30, 150) + chance.uniform(5, 30) * step
    assert explain(after(job, seconds, ranks=ranks, jitter=0.1, seed=seed, **platform)).ranks == ()


def with_recent(evidence, field, values, best=None):
    def changed(rank):
        recent = replace(rank.pace.recent, **{field: values[rank.rank]})
        then = rank.pace.best and replace(rank.pace.best, **{field: best and best[rank.rank]})
        return replace(rank, pace=replace(rank.pace, recent=recent, best=then))

    return replace(evidence, ranks=tuple(map(changed, evidence.ranks)))


@pytest.mark.parametrize(
    ("busy", "expected"),
    [
        ([0.7, 0.7, 1, 0.7], ("rank", (2,))),
        ([0.7, 1, 1, 0.7], ("rank", (1, 2))),
        ([1, 0.7, 1, 0.7], ("rank", (2,))),  # Rank 0's were always busy.
        ([1, 0.98, 1, 1], ("all", ())),
        ([0.5, 0.5, 0.5, 0.5], ("all", ())),  # Half of the workers are an evaluation's.
        ([None] * 4, ("rank", (2,))),
    ],
)
def test_a_rank_is_not_named_for_being_the_slowest_of_many_slow_loaders(busy, expected):
    evidence = with_recent(after(slowed(LOAD, 0.4, [2])), "workers_busy", busy, best=[1, 0.2, 0.2, 0.2])
    assert said(evidence)[:3] == (*expected, "data")


def test_nor_is_it_in_a_job_that_was_always_short_of_data():
    evidence = with_recent(after(slowed(LOAD, 0.4, [2], onset=0)), "workers_busy", [1] * 4)
    assert (explain(evidence).cause, explain(evidence).spared) == ("none", (2,))
    assert "Give the DataLoader more workers" in words(evidence)


OPAQUE = "call", (("/app/data.py", "tokenize", 7),)


def test_a_host_that_is_late_in_a_library_call_is_named_once_its_gpu_is_seen_to_idle():
    evidence = after(slowed(OPAQUE, 0.6, [2], usual=ON_GPU), **UNTIMED)
    idle = with_recent(evidence, "recorded_share", [0.9, 0.9, 0.72, 0.9], best=[0.86] * 4)
    assert said(idle) == ("rank", (2,), "other", "data.py:7 in tokenize")
    assert said(with_recent(evidence, "recorded_share", [0.9] * 4, best=[0.86] * 4))[:2] == ("unknown", ())
    everyone = after(slowed(OPAQUE, 0.6, EVERY_RANK, usual=ON_GPU), **TIMED)
    assert said(everyone) == ("all", (), "other", "data.py:7 in tokenize")


@pytest.mark.parametrize("slower_by", [0, 0.3])
def test_a_rank_that_waits_for_its_gpu_to_log_the_loss_is_not_late(slower_by):
    """The others' hosts run ahead, so they always have something queued."""

    def job(rank, step, now):
        return [(OPAQUE if rank == 0 else ON_GPU, 0.4 * (1 + slower_by * (now > 100)))]

    shares = [1 - 0.3 / (1 + slower_by), 1, 1, 1]
    evidence = with_recent(after(job, **UNTIMED), "recorded_share", shares, best=[0.7, 1, 1, 1])
    assert (explain(evidence).ranks, explain(evidence).syncing) == ((), (0,))
    assert explain(only(evidence, 0)).syncing == (0,)


def test_host_work_that_every_rank_has_does_not_make_the_one_that_logs_late():
    job = slowed(AUGMENT, 0.3, EVERY_RANK, onset=0, usual=ON_GPU)
    assert explain(with_recent(after(job, **UNTIMED), "recorded_share", [0.4, 1, 1, 1])).syncing == (0,)


@pytest.mark.parametrize("in_sight", [EVERY_RANK, [2, 3], [2]])
def test_a_host_with_work_of_its_own_is_not_taken_to_wait_for_its_gpu(in_sight):
    job = slowed(AUGMENT, 0.2, [2, 3], onset=0, usual=ON_GPU)
    evidence = with_recent(after(job, **UNTIMED), "recorded_share", [1, 1, 0.7, 0.7])
    assert explain(only(evidence, *in_sight)).syncing == ()


def test_with_timing_a_rank_that_communicates_least_is_late_wherever_its_host_is():
    job = slowed(ON_GPU, 0.5, [1], onset=0, usual=ON_GPU)
    assert explain(with_recent(after(job, **TIMED), "recorded_share", [0.35, 0.02, 0.35, 0.35])).syncing == ()


def test_every_host_of_a_deep_pipeline_is_slower_although_each_shows_only_part_of_the_loss():
    evidence = after(slowed(AUGMENT, 1.5, EVERY_RANK, usual=ON_GPU), stages=4, idle=0.8, **UNTIMED)
    assert said(evidence) == ("all", (), "other", "data.py:12 in augment")
