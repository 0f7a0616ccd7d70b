"""Jobs that start again on other nodes, so that no node sees a restart."""

from lab.prometheus import DEPLOY
from lab.simulation.lives import GOODPUT_RULES, TICK, TURN, Life
from lab.simulation.replay import RULES, ask, input_series

LOOPS = 'group by (training_job) (ALERTS{alertname="NcclJobRestartLoop"})'


def looping(series, seconds, interval):
    files = [*RULES, GOODPUT_RULES, DEPLOY / "prometheus/jobs.rules.yml"]
    found = ask(series, {"loops": LOOPS}, seconds, interval=interval, rule_files=files, turn=TURN)
    return {labels["training_job"] for labels, _ in found}


def moving(name, moves, *, end=Life.crash, runs_again=True):
    life = Life(name)
    life.job.step_seconds = 1
    for attempt in range(moves + runs_again):
        life.start(15)
        life.train(90)
        if attempt < moves:
            end(life)
            life.spend(None, 45)
            life.nodes = [life.job.add_node() for _ in life.nodes]
    life.spend("training" if runs_again else None, 600 - life.job.now)
    return life


def test_three_restarts_after_training_are_a_loop():
    lives = [
        moving("thrice", 3),
        moving("twice", 2),
        moving("given-up", 3, runs_again=False),
        moving("sweep", 3, end=Life.finish),
    ]
    series = [entry for life in lives for entry in input_series(life.scrapes)]
    assert looping(series, 600, TICK) == {"thrice"}


def attempts(job, count, *, fail=True):
    """Every five minutes another node starts. It fails a minute later, and has forgotten the job before the next."""
    for number in range(count):
        labels, began = f'{{training_job="{job}",instance="n{number}",node="n{number}"', number * 300
        wait = "_ " * (number * 5)
        yield {"series": f"nccl_job_start_timestamp_seconds{labels}}}", "values": f"{wait}{began}x3 stale"}
        if fail and number < count - 1:
            series = f'nccl_last_failure_timestamp_seconds{labels},cause="cuda_oom"}}'
            yield {"series": series, "values": f"{wait}_ {began + 60}x2 stale"}


def test_so_are_three_after_logged_failures_at_start_up():
    series = [*attempts("thrice", 4), *attempts("twice", 3), *attempts("nodes-come-late", 4, fail=False)]
    assert looping(series, 1080, 60) == {"thrice"}
