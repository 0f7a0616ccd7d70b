"""Simulated jobs, through the real probe's account, the daemon and the shipped rules."""

import pytest

from lab.simulation.lives import Life, accounts_of, random_life
from nccl_exporter.goodput.phases import Phase

STORIES = {}


def story(**options):
    return lambda tell: STORIES.setdefault(tell.__name__.replace("_", "-"), (tell, options))


@story()
def one_rank_saves_and_the_other_node_waits(life):
    life.save(150)


@story(per_node=1)
def a_rank_that_is_alone_on_its_node_hangs(life):
    life.hang(90)


@story(per_node=1)
def a_debugger_holds_up_every_node(life):
    life.hold_up("paused", 240, doing="debugger")


@story()
def a_loader_hangs(life):
    life.hold_up("stalled", 120, "data", doing="stuck")


@story()
def a_save_hangs_and_the_job_is_restarted(life):
    life.hold_up("stalled", 240, "checkpoint", doing="stuck")
    life.happenings["save"] += 1
    life.restart(60)
    life.start(15)


@story()
def a_late_batch_comes_a_moment_before_the_next_progress(life):
    life.hold_up("waiting", 27, "data", doing="stuck")
    life.job.activities = {}
    life.spend("training", 3)


@story()
def after_a_late_batch_the_other_rank_tells_its_progress_first(life):
    life.train(30)
    life.hold_up("waiting", 27, "data", doing="stuck", rank=3)
    life.job.lagging = 3
    life.train(3)
    life.job.lagging = None
    life.train(9)
    life.hold_up("paused", 45, "evaluation", rank=0)


@story()
def a_long_evaluation_ends_a_moment_before_the_next_progress(life):
    life.hold_up("paused", 330, "evaluation")
    life.job.activities = {}
    life.spend("training", 3)


@story()
def ranks_make_different_calls(life):
    life.job.mismatch(2)
    life.spend("stalled", 120)


@story()
def the_network_hangs(life):
    life.job.hang_network(1)
    life.spend("stalled", 180)


@story(log_every=10)
def a_crash_is_restarted_at_once(life):
    life.save(6)
    life.train(90)
    life.restart(3)
    life.start(15)


@story()
def the_next_attempt_runs_elsewhere_and_fails_before_it_has_caught_up(life):
    life.move(120)
    life.start(60)
    life.train(60)
    life.restart(30)
    life.start(60)


@story()
def a_run_that_finished_is_followed_by_another(life):
    life.finish()
    life.spend("restarting", 15)
    life.start(30)


@story()
def a_job_that_has_saved_counts_from_zero_again(life):
    for _ in range(2):
        life.save(6)
        life.train(30)
    life.save(6)
    life.restart(30)
    life.number_steps_anew()
    life.start(30)


@story()
def a_job_that_has_saved_twice_resumes(life):
    for _ in range(2):
        life.save(6)
        life.train(60)
    life.restart(30)
    life.start(30)


@story(log_every=0)
def no_step_is_logged(life):
    life.restart(30)
    life.start(30)


@story()
def every_daemon_restarts_in_a_save(life):
    life.save(30)
    for node in life.nodes:
        node.restart_exporter()
    life.spend("checkpointing", 60)


@story()
def nothing_is_scraped_for_ten_minutes(life):
    life.unscraped = set(life.nodes)
    life.save(60)
    life.train(480)
    life.hang(60)
    life.unscraped = set()


@story()
def one_clock_is_twenty_minutes_ahead(life):
    life.save(60)


@pytest.fixture(scope="module")
def lives():
    lives = [random_life(seed, 2000) for seed in range(2)]
    for name, (tell, options) in STORIES.items():
        lives.append(life := Life(name, **options))
        life.job.step_seconds = 1
        life.nodes[-1].clock_error += 1200 * ("clock" in name)
        life.start(45)
        life.train(120)
        tell(life)
        life.train(150)
        life.finish()
    return lives


@pytest.fixture(scope="module", params=["promtool", "promtool-2.42"])
def accounts(request, lives):
    said = accounts_of(lives, request.param)
    return {life.job.name: (life, said[life.job.name]) for life in lives}


@pytest.mark.parametrize("name", [*STORIES, "job0", "job1"])
def test_every_second_goes_to_its_phase(accounts, name):
    life, said = accounts[name]
    truth = {phase.value: life.truth[phase] for phase in Phase}
    assert {phase: said[phase] for phase in truth} == pytest.approx(truth, abs=9, rel=0.03)
    assert sum(said[phase] for phase in truth) == pytest.approx(life.truth.total(), rel=0.01)
    assert {event: said[event] for event in ("save", "failure") if said[event]} == life.happenings
    assert said["failure_without_steps"] == (
        name in ("no-step-is-logged", "a-job-that-has-saved-counts-from-zero-again")
    )
