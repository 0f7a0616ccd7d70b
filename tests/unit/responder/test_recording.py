"""From a page to the end of its incident."""

import pytest
from msgspec.structs import replace

from lab import log_lines
from lab.simulation.inspected import whole
from lab.simulation.job import Job
from lab.simulation.schedule import Layout
from nccl_exporter.events.files import LogRead, LogTotals
from nccl_exporter.events.probe import Group
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.inspection.wire import decode_node
from nccl_exporter.outputs.evidence import Evidence
from nccl_exporter.responder import incident_updates
from nccl_exporter.responder.job_poller import Look
from nccl_exporter.responder.store import incidents
from tests.support.inspected import running, stalled
from tests.support.ranks import Node
from tests.support.responding import break_gpu_and_halt, break_port, kill_all, responding, restart, stored_job


@pytest.fixture
def scene(tmp_path):
    with responding(stalled(start=1000), tmp_path) as scene:
        yield scene


def test_a_stall_is_one_record_however_often_it_is_delivered(scene):
    for _ in range(4):
        assert scene.page() == "recorded"
        scene.follow(20)
    [incident] = scene.incidents
    assert (incident.suspect_ranks, incident.suspect_nodes, incident.cause) == ((5,), ("llama-node-1",), "stuck")
    assert (incident.outcome, incident.scheduler_job) == ("open", "research/llama")
    assert incident.idle_gpu_hours == pytest.approx(8 * 95 / 3600, rel=0.02)
    assert stored_job(scene).verdict.suspects == (5,)
    named = [each.name for kind in ("node", "gpu", "line") for each in scene.named(kind)]
    assert named == ["data.py:42 in next_batch"]


def test_a_node_that_dates_the_stall_years_back_adds_a_week_at_most():
    bundle = whole(stalled(start=1000)).bundle
    first, *others = bundle.nodes
    job = WholeJob(replace(bundle, nodes=(replace(first, time=2e9), *others)))
    assert job.stalled_for > 1e9
    incident = incident_updates.incident_of(job, Look(2e9, job))
    assert (incident.idle_until, incident.idle_gpu_hours) == (2e9, 8 * 7 * 24)


def test_idle_time_is_booked_under_the_whole_jobs_cause_where_no_node_knows_it(tmp_path):
    job = stalled(lambda job: job.halt(5), per_node=1)
    booked = {key[1] for node in job.nodes for key, seconds in node.snapshot.stalled_gpu_seconds.items() if seconds}
    assert booked == {"unknown"}
    with responding(job, tmp_path) as scene:
        scene.page()
        scene.follow(30)
        labels = {"training_namespace": "research", "cause": "stuck"}
        seconds = scene.counters.registry.get_sample_value("nccl_responder_idle_gpu_seconds_total", labels)
    assert seconds == pytest.approx(8 * 45, rel=0.03)


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (lambda job: job.resume(), "recovered"),
        (restart, "restarted"),
        (lambda job: kill_all(job, exit_code=-6, logged=True), "failed"),
        (lambda job: job.delete_pods(), "cancelled"),
    ],
)
def test_it_notes_how_the_incident_ended_and_a_late_delivery_adds_nothing(scene, end, outcome):
    scene.page()
    scene.follow(30)
    ended_at = scene.job.now
    end(scene.job)
    scene.follow(40)
    scene.page()
    [incident] = scene.incidents
    assert (incident.outcome, incident.suspect_ranks, incident.cause) == (outcome, (5,), "stuck")
    assert incident.idle_until == pytest.approx(ended_at, abs=1)


def test_one_glimpse_of_progress_before_the_job_dies_is_no_recovery(scene):
    scene.page()
    scene.job.resume()
    scene.follow(10)
    kill_all(scene.job, exit_code=-6, logged=True)
    scene.follow(20)
    assert [incident.outcome for incident in scene.incidents] == ["failed"]


@pytest.mark.parametrize("between", [lambda job: job.resume(), restart])
@pytest.mark.parametrize("is_watched", [True, False])
def test_a_second_stall_under_the_same_page_is_a_second_incident(scene, between, is_watched):
    scene.page()
    between(scene.job)
    scene.follow(30) if is_watched else scene.job.run(30)
    scene.job.halt(2)
    scene.job.run(15)
    scene.follow(20)
    assert [(each.suspect_ranks, each.outcome == "open") for each in scene.incidents] == [((5,), False), ((2,), True)]
    assert scene.incidents[0].idle_seconds < 20


def test_a_pause_that_the_rules_would_not_page_for_opens_nothing_under_an_old_page(scene):
    scene.page()
    scene.job.resume()
    scene.follow(30)
    scene.is_page_due = False
    scene.job.halt(2)
    scene.follow(20)
    assert len(scene.incidents) == 1


def test_a_restarted_daemon_does_not_split_an_incident(scene):
    scene.page()
    for node in scene.job.nodes:
        node.restart_exporter()
    scene.follow(60)
    assert [incident.outcome for incident in scene.incidents] == ["open"]


def test_a_verdict_improves_as_a_node_comes_into_sight_and_stays_as_the_job_dies(scene):
    scene.job.nodes[1].reachable = False
    scene.page()
    assert (scene.incidents[0].suspect_ranks, scene.incidents[0].idle_gpus) == ((), 8)
    scene.job.nodes[1].reachable = True
    scene.follow(10)
    scene.job.kill(0, exit_code=-6, logged=True)
    scene.follow(20)
    [incident] = scene.incidents
    assert incident.suspect_ranks == stored_job(scene).verdict.suspects == (5,)


def test_blindness_is_not_idle_time_and_the_same_stall_is_taken_up_again(scene):
    scene.page()
    scene.problem = "Prometheus is down"
    assert scene.page() == "retry"
    scene.follow(890)
    assert scene.incidents[0].outcome == "open"
    scene.follow(30)
    assert (scene.incidents[0].outcome, round(scene.incidents[0].idle_seconds)) == ("lost_sight", 15)
    scene.problem = ""
    scene.page()
    assert [incident.outcome for incident in scene.incidents] == ["open"]


def test_hours_of_training_that_nobody_watched_are_not_booked_as_idle(scene):
    scene.page()
    scene.job.resume()
    scene.job.run(600, tick=4)
    kill_all(scene.job, exit_code=1, logged=True)
    scene.follow(10)
    assert (scene.incidents[0].outcome, round(scene.incidents[0].idle_seconds)) == ("failed", 15)


def test_a_job_that_died_before_the_first_look_is_recorded_once_for_each_attempt(tmp_path):
    job = running(start=1000)
    with responding(job, tmp_path) as scene:
        scene.alerts, scene.is_page_due = {"NcclJobFailed"}, False
        for attempts in (1, 2):
            kill_all(job, exit_code=1, logged=True)
            job.run(20)
            for _ in range(2):
                scene.page()
                scene.follow(100)
            assert [incident.outcome for incident in scene.incidents] == ["failed"] * attempts
            job.launch(job.nodes)
            job.run(20)
        assert scene.named("node") == []


@pytest.mark.parametrize("strike", [lambda job: None, lambda job: job.halt(5, doing="busy")], ids=["healthy", "saving"])
@pytest.mark.parametrize("alerts", [set(), {"NcclJobFailed"}], ids=["none", "of an earlier crash"])
def test_a_page_that_prometheus_did_not_send_stores_nothing(tmp_path, strike, alerts):
    with responding(stalled(strike), tmp_path) as scene:
        scene.alerts, scene.is_page_due = alerts, False
        assert (scene.page(), scene.incidents) == ("ignored", [])


@pytest.mark.parametrize(
    ("strike", "cause", "nodes", "lines"),
    [
        (lambda job: job.halt(5, doing="busy"), "busy", [], ["checkpoint.py:17 in save"]),
        (lambda job: job.halt(5), "stuck", [], ["data.py:42 in next_batch"]),
        (lambda job: job.block_driver(5), "left_behind", [("llama-node-1", 0)], []),
        (lambda job: job.mismatch(5), "mismatch", [], ["train.py:7 in log_metrics"]),
        (lambda job: job.hang_network(5), "unknown", [], []),
        (lambda job: job.kill(5, exit_code=1, logged=True), "exited", [], []),
        (break_port, "hardware", [("llama-node-1", 1)], []),
        (break_gpu_and_halt, "stuck", [("llama-node-1", 1)], ["data.py:42 in next_batch"]),
    ],
)
def test_what_counts_against_a_node_and_a_line(tmp_path, strike, cause, nodes, lines):
    with responding(stalled(strike, start=1000), tmp_path) as scene:
        scene.page()
        assert scene.incidents[0].cause == cause
        assert [(each.name, each.breakdowns) for each in scene.named("node")] == nodes
        assert [each.name for each in scene.named("line")] == lines


def test_a_crash_soon_after_a_recovery_is_an_incident_of_its_own(scene):
    scene.page()
    scene.job.resume()
    scene.follow(30)
    kill_all(scene.job, exit_code=1, logged=True)
    scene.follow(10)
    assert [incident.outcome for incident in scene.incidents] == ["recovered", "failed"]
    first, second = scene.incidents
    assert scene.store.transact(lambda db: incidents.failed_at(db, scene.key, first.idle_until + 1)) is None
    assert scene.store.transact(lambda db: incidents.failed_at(db, scene.key, second.idle_until - 1)) == second


def test_a_crash_and_the_wait_of_those_who_outlive_it_are_one_incident(tmp_path):
    job = running(start=1000)
    with responding(job, tmp_path) as scene:
        scene.alerts, scene.is_page_due = {"NcclJobFailed"}, False
        job.workers[5].ends, job.workers[5].exit_code = job.now + 0.5, 1
        job.run(3)
        scene.page()
        assert [incident.outcome for incident in scene.incidents] == ["failed"]
        job.run(2)  # The others run on for a moment.
        job.halt(5, doing="waiting")
        scene.is_page_due = True
        job.run(40)
        scene.page()
        assert [(each.outcome, each.suspect_ranks, each.idle_gpus) for each in scene.incidents] == [("open", (5,), 8)]
        kill_all(job)
        scene.follow(20)
        assert [incident.outcome for incident in scene.incidents] == ["failed"]


def test_a_crash_gets_its_cause_from_a_log_that_is_read_after_the_first_look(tmp_path):
    job = running(start=1000)
    with responding(job, tmp_path) as scene:
        scene.alerts, scene.is_page_due = {"NcclJobFailed"}, False
        job.workers[5].ends, job.workers[5].exit_code = job.now + 0.5, -9
        job.run(3)
        scene.page()
        assert [incident.cause for incident in scene.incidents] == ["unknown"]
        kill_all(job, logged=True)
        scene.follow(20)
        assert [(each.cause, each.idle_gpus) for each in scene.incidents] == [("process_killed", 8)]


def test_a_job_that_takes_a_hung_jobs_name_is_not_its_restart(tmp_path):
    with responding(stalled(start=1000, slurm_job="7"), tmp_path) as scene:
        scene.page()
        scene.others = [Job(Layout(2, 1, 4), name="other", start=scene.job.now, slurm_job="8", env={"NCCL_EXPORTER_JOB": "slurm-7"})]  # fmt: skip
        scene.follow(100)
        assert [(each.outcome, round(each.idle_seconds)) for each in scene.incidents] == [("open", 115)]


def test_one_failed_look_does_not_end_the_watch_for_a_second_stall(tmp_path):
    def script(scene):
        yield scene.job.resume()
        yield from range(3)
        scene.problem = "Prometheus is down"
        yield
        scene.problem = ""
        scene.job.halt(2)
        yield from range(3)
        kill_all(scene.job, exit_code=-6, logged=True)
        scene.alerts = set()

    with responding(stalled(start=1000), tmp_path, interval=1e-9) as scene:
        scene.follow_by_itself(script(scene))
        assert [each.suspect_ranks for each in scene.incidents] == [(5,), (2,)]


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_second_stall_is_its_own_where_the_step_and_the_busiest_group_stood_still(scene, is_watched):
    """As in an evaluation on another group."""
    record = scene.job._record
    trained = Group(name="training", torch_name="training", size=8, enqueued=5000, completed=5000)
    scene.job._record = lambda *given: replace(own := record(*given), groups=(*own.groups, trained))
    scene.job.logged = lambda *_: LogTotals(files=1, read_bytes=0, unread_bytes=0)
    scene.job.run(1)
    scene.page()
    scene.job.resume()
    scene.follow(30) if is_watched else scene.job.run(30)
    scene.job.halt(2)
    scene.job.run(15)
    scene.follow(20)
    assert [(each.suspect_ranks, each.outcome) for each in scene.incidents] == [((5,), "recovered"), ((2,), "open")]


def test_a_pages_link_leads_to_its_own_incident_or_to_none(scene):
    def linked(*times):
        found = scene.store.transact(lambda db: incidents.paged_at(db, scene.key, *times))
        return found and found.id

    first = scene.job.now, scene.job.now - 15
    scene.page()
    scene.job.resume()
    scene.job.run(25)
    scene.job.halt(2)
    scene.job.run(35)
    second = scene.job.now, scene.job.now - 35
    assert (linked(*first), linked(*second)) == (1, None)
    scene.page()
    assert (linked(*first), linked(*second), linked(first[0]), linked(second[0])) == (1, 2, 1, 2)


def test_a_claimed_size_is_not_counted_as_gpus():
    bundle = whole(stalled(start=1000)).bundle
    nodes = [replace(node, jobs=(replace(job, evidence=replace(job.evidence, world_size=100_000)),)) for node in bundle.nodes for job in node.jobs]  # fmt: skip
    job = WholeJob(replace(bundle, nodes=tuple(nodes)))
    assert incident_updates.incident_of(job, Look(bundle.time, job)).idle_gpus == 8


def test_a_job_seen_only_in_its_log_lost_its_timeout_on_the_ranks_that_logged_it():
    node = Node()
    node.apply(
        LogRead("/job.out", (1, 1), tuple(log_lines.scan(log_lines.steps(1, 5) + log_lines.timeouts(*range(8)))))
    )
    node.tick()
    [job] = jobs_of([decode_node(Evidence(node.snapshot).encode(node.mono))], (), node.now.wall)
    incident = incident_updates.incident_of(job, Look(node.now.wall, job))
    assert (incident.idle_gpus, incident.idle_gpu_hours) == (8, pytest.approx(8 * 600 / 3600, rel=0.01))


def test_a_webhook_alone_does_not_store_a_muted_job(tmp_path):
    with responding(stalled(start=1000, env={"NCCL_EXPORTER_PAGING": "false"}), tmp_path) as scene:
        scene.alerts, scene.is_page_due = set(), False
        assert (scene.page(), scene.incidents) == ("ignored", [])


def test_a_node_that_died_is_listed_and_is_no_offender(scene):
    scene.job.nodes[1].reachable = False
    scene.page()
    assert ([each.name for each in scene.named("lost_node")], scene.named("node")) == (["llama-node-1"], [])
    scene.job.nodes[1].reachable = True
    scene.follow(10)
    assert scene.named("lost_node") == []
