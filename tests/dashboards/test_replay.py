"""Every query of every dashboard, on a job that is healthy, then straggles, then stalls, then times out."""

import math

import pytest

from grafana.colors import JOB_STATES, RANK_STATES
from lab.dashboards import load_dashboards
from lab.live_job import CULPRIT, CULPRIT_GPU, CULPRIT_NODE, STRAGGLER, LiveJob


def verdict(live, end):
    """The Job dashboard's sentence, and the job's state on the Fleet dashboard, which must be the same."""
    said, *more = live.visit("nccl-job", end).panel("Verdict")[0].series
    assert more == [], said
    jobs = live.visit("nccl-fleet", end).panel("Jobs, worst first")[0].series
    (listed,) = [job for job in jobs if job["metric"]["training_job"] == "llama"]
    assert said["value"][1] == listed["value"][1]
    return said["metric"]["text"], list(JOB_STATES)[int(listed["value"][1])]


def values(visit, title, label, query=0):
    """The last value of each series, by label."""
    series = visit.panel(title)[query].series
    return {one["metric"].get(label): float((one.get("value") or one["values"][-1])[1]) for one in series}


def has_data(answer):
    if answer.what.startswith("variable"):
        return bool(answer.series)
    points = [point for one in answer.series for point in one.get("values") or [one["value"]]]
    return any(math.isfinite(float(value)) for _, value in points)


def test_replay(tmp_path):
    with LiveJob(tmp_path) as live:
        healthy = live.play_until('sum(nccl_job:ranks:sum{state="running"}) == 32')
        live.straggle()
        straggling = live.play_until('ALERTS{alertname="NcclRankStraggling", alertstate="firing"}')
        live.hang()
        live.break_the_node()
        stalled = live.play_until('nccl_rank:suspect:info and on () ALERTS{alertname="NcclJobStalled"}')
        live.play_until('count_over_time(nccl_job:gpu_seconds:added{phase="stalled"}[1m])')
        live.time_out()
        live.add_a_job_out_of_sight()
        live.add_a_job_on_a_later_pytorch()
        failed = live.play_until('sum(nccl_job:ranks:sum{state="exited"}) == 32 and on () nccl_job:unwatched:info')

        assert live.prometheus.rule_errors() == {}
        assert verdict(live, healthy) == ("Running", "running")
        assert verdict(live, straggling) == (f"Running, slowed by rank {STRAGGLER} on llama-node-3", "straggling")
        assert verdict(live, stalled) == (f"Rank {CULPRIT} on {CULPRIT_NODE}: stuck", "stalled")
        assert verdict(live, failed) == ("Failed: collective_timeout", "failed")
        check_nothing_is_blamed(live, healthy)
        stragglers = live.visit("nccl-job", straggling).labels("Stragglers: time spent in collectives", "rank", query=1)
        assert stragglers == [str(STRAGGLER)]
        check_the_pace(live.visit("nccl-job", stalled))
        check_the_job(live.visit("nccl-job", stalled))
        check_the_node_and_fleet(live, stalled)
        assert live.visit("nccl-job", failed).labels("Suspects in this time range", "rank") == [str(CULPRIT)]
        check_the_goodput(live, failed)
        unwatched = live.visit("nccl-fleet", failed).labels("Jobs that could not be paged for", "training_job")
        assert unwatched == ["/logs/elsewhere.out"]
        assert live.visit("nccl-fleet", failed).labels("Jobs whose recorder cannot be read", "torch") == ["2.19.0"]
        assert (
            live.visit("nccl-job", stalled, training_job="other").labels("Verdict", "text")[0].startswith("No such job")
        )

        for uid in load_dashboards():
            at_stall, at_failure = (list(live.visit(uid, end).everything()) for end in (stalled, failed))
            empty = {
                one.what
                for one, later in zip(at_stall, at_failure, strict=True)
                if not (has_data(one) or has_data(later))
            }
            # This Prometheus has no cluster label, and must need none.
            assert empty == {"variable cluster"}, uid


def check_nothing_is_blamed(live, end):
    job, fleet = live.visit("nccl-job", end), live.visit("nccl-fleet", end)
    assert job.labels("Line of code", "text") == ["No suspect"]
    assert job.labels("Suspects in this time range", "rank") == job.labels("Watchdog in", "") == []
    for title, expected in {
        "Stalled jobs": 0,
        "Ranks running": 32,
        "Probe coverage": 1,
        "Unhealthy GPUs": 0,
        "Blind nodes": 0,
    }.items():
        assert values(fleet, title, "") == {None: expected}, title


def check_the_goodput(live, end):
    goodput, fleet = live.visit("nccl-goodput", end), live.visit("nccl-fleet", end)
    hours = values(goodput, "GPU-hours by phase", "phase")
    assert hours["stalled"] == round(values(fleet, "GPU-hours stalled", "")[None], 2) > 32 * 18 / 3600
    assert values(goodput, "Goodput", "")[None] == pytest.approx(hours["training"] / sum(hours.values()), abs=0.03)
    assert goodput.labels("Jobs that lose most", "phase", query=2) == ["stalled"]
    assert values(goodput, "Jobs with redone not known", "") == {None: 0}


def check_the_pace(job):
    assert round(values(job, "Steps take longer by", "")[None], 1) == 0.5
    assert job.labels("Why it is slow", "text")[0].startswith(f"Rank {STRAGGLER} on llama-node-3 holds the others up")
    assert round(values(job, "Step time", "unit")["step"], 1) == 0.6
    assert round(sum(values(job, "Time by activity", "activity").values())) == 1


def check_the_job(job):
    assert job.labels("Line of code", "text") == ["data.py:42 in next_batch"]
    assert sum(values(job, "What the ranks wait in", "collective").values()) == 31
    assert job.labels("Hardware as a stall began", "what") == ["reported Xid 74"]
    assert 500 < values(job, "Watchdog in", "")[None] < 600
    states = values(job, "Rank states", "rank")
    assert len(states) == 16
    assert list(states) == sorted(states, key=int)
    assert states.pop(str(CULPRIT)) == RANK_STATES["stuck"].code
    assert str(STRAGGLER) in states
    assert set(states.values()) == {RANK_STATES["waiting"].code}
    assert values(job, "All ranks, by state", "state").items() >= {"waiting": 31, "stuck": 1}.items()
    behind = job.panel("Behind its group")[1].series
    assert any(row["metric"]["state"] == "stuck" and float(row["value"][1]) > 0 for row in behind)


def check_the_node_and_fleet(live, end):
    node, fleet = live.visit("nccl-node", end), live.visit("nccl-fleet", end)
    rows = [row["metric"] for row in node.panel("The rank on each GPU")[0].series]
    assert {(row["gpu"], row["rank"]) for row in rows} == {(str(gpu), str(16 + gpu)) for gpu in range(8)}
    assert [row["gpu"] for row in rows if row["state"] == "stuck"] == [str(CULPRIT_GPU)]
    assert values(node, "Utilisation", "gpu") == {str(gpu): float(gpu != CULPRIT_GPU) for gpu in range(8)}
    assert values(node, "Power", "gpu")["0"] == 118
    problems = ["NVLink down", "Throttled: hw_thermal", "Xid 74"]
    assert node.labels("Problems", "problem") == problems
    assert fleet.labels("GPU problems", "problem") == problems
    assert set(fleet.labels("GPU problems", "node")) == {CULPRIT_NODE}
    assert values(fleet, "Unhealthy GPUs", "") == {None: 2}
    assert values(fleet, "Blind nodes", "") == values(fleet, "Stalled jobs", "") == {None: 1}
    assert live.visit("nccl-exporter", end).labels("Blind spots", "collector") == ["stacks"]
