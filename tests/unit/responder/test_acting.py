"""When the responder acts, and when it refuses. The scheduler is Slurm, whose commands are stand-ins."""

import asyncio
import threading
from contextlib import ExitStack

import pytest

from nccl_exporter.responder.actions import slurm as slurm_actions
from nccl_exporter.responder.actions.plan import Step
from nccl_exporter.responder.actions.slurm import Slurm
from nccl_exporter.responder.records import Action
from nccl_exporter.responder.store import journal
from nccl_exporter.sources.slurm.squeue import SqueueError
from tests.support.inspected import running, stalled
from tests.support.responding import break_gpu_and_halt, break_port, responding, restart, stored_job
from tests.support.slurm_commands import OPTED_IN, SlurmCommands

REQUEUE = ["scontrol", "requeue", "7"]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    commands = SlurmCommands(tmp_path / "bin")
    monkeypatch.setenv("PATH", commands.path)
    return commands


@pytest.fixture
def paged(tmp_path, slurm):
    """Gives a scene whose job has hung and paged."""

    def paged(strike=lambda job: job.halt(5), actions=("requeue",), accounts=(), columns=(), env=None, **policy):
        job = stalled(strike, start=1000, slurm_job="7", env=env)
        slurm.add(job, **dict(columns))
        schedulers = dict.fromkeys(map(Action, actions), Slurm(accounts, requeue_delay=0))
        scene = stack.enter_context(responding(job, tmp_path / "data", schedulers, **policy))
        scene.page()
        return scene

    with ExitStack() as stack:
        yield paged


def results(scene):
    return [(each.action, each.result) for each in scene.actions]


def test_with_no_action_switched_on_nothing_is_done_or_refused(paged, slurm):
    scene = paged(actions=())
    scene.follow(60)
    assert (scene.actions, slurm.calls) == ([], [])


def test_it_requeues_once_after_a_second_look_and_says_that_it_ended_the_incident(paged, slurm):
    scene = paged(after=1)
    scene.follow(10)
    assert slurm.calls == []
    scene.follow(200)
    assert (slurm.calls, results(scene)) == ([REQUEUE], [("requeue", "done")])
    assert stored_job(scene).bundle.time == scene.actions[0].time
    restart(scene.job)
    scene.follow(20)
    assert scene.incidents[0].outcome == "stopped_by_responder"


def test_it_waits_for_as_long_as_it_is_told_to(paged, slurm):
    scene = paged(after=300)
    scene.follow(280)
    assert slurm.calls == []
    scene.follow(10)
    assert slurm.calls == [REQUEUE]


def test_a_dry_run_records_and_does_nothing_and_does_not_use_up_the_real_thing(paged, slurm, tmp_path):
    scene = paged(is_dry_run=True, budget=journal.Budget(1, 1))
    scene.follow(200)
    assert (slurm.calls, results(scene)) == ([], [("requeue", "dry_run")])
    scene.store.close()
    with responding(scene.job, tmp_path / "data", {Action.REQUEUE: Slurm((), 5)}, budget=journal.Budget(1, 1)) as live:
        live.follow(20)
    assert slurm.calls == [REQUEUE]


def hide_a_node(job):
    job.halt(5)
    job.nodes[0].reachable = False


@pytest.mark.parametrize(
    ("strike", "columns", "reason"),
    [
        (lambda job: job.halt(5, doing="busy"), {}, "a rank is busy"),
        (lambda job: job.halt(5, doing="computing"), {}, "a rank is busy"),
        (hide_a_node, {}, "not every rank is in sight"),
        (lambda job: job.halt(5), {"Comment": "(null)"}, "has not opted in"),
        (lambda job: job.halt(5), {"Comment": f"not-{OPTED_IN}"}, "has not opted in"),
        (lambda job: job.halt(5), {"Comment": f"{OPTED_IN} nccl-exporter/actions=disabled"}, "has opted out"),
        (lambda job: job.halt(5), {"Comment": "nccl-exporter/actions: disabled"}, "has opted out"),
        (lambda job: job.halt(5), {"State": "SUSPENDED"}, "is SUSPENDED"),
        (lambda job: job.halt(5), {"StartTime": "1030"}, "started after its ranks"),
        (lambda job: job.halt(5), {"Requeue": "0"}, "--no-requeue"),
        (lambda job: job.halt(5), {"JobID": "8"}, "has no job 7"),
    ],
)
def test_a_refusal_is_stored_once_with_its_reason(paged, slurm, strike, columns, reason):
    scene = paged(strike, columns=columns)
    scene.follow(150)
    assert slurm.calls == []
    assert [(each.result, reason in each.reason) for each in scene.actions] == [("refused", True)], scene.actions


@pytest.mark.parametrize(("alerts", "is_due"), [(set(), True), ({"NcclJobStalled"}, False)], ids=["shadow", "old"])
def test_a_true_stall_is_not_acted_on_unless_our_own_prometheus_pages_for_it(paged, slurm, alerts, is_due):
    scene = paged()
    scene.alerts, scene.is_page_due = alerts, is_due
    scene.follow(60)
    assert (slurm.calls, [each.reason for each in scene.actions]) == ([], ["our own Prometheus is not paging for this stall"])  # fmt: skip


def test_a_rank_that_only_seems_stuck_for_one_look_is_left_alone(paged, slurm):
    scene = paged(lambda job: job.halt(5, doing="busy"))
    for doing in ["busy"] * 3 + ["stopped", "busy"] * 3:
        scene.job.workers[5].doing = doing
        scene.follow(10)
    assert slurm.calls == []


@pytest.mark.parametrize(("comment", "calls"), [("(null)", [REQUEUE]), ("nccl-exporter/actions=no", [])])
def test_an_account_can_opt_in_and_its_job_out(paged, slurm, comment, calls):
    paged(accounts=["research"], columns={"Comment": comment}).follow(30)
    assert slurm.calls == calls


def test_a_job_can_opt_in_while_it_hangs(paged, slurm):
    scene = paged(columns={"Comment": "(null)"})
    scene.follow(30)
    slurm.change(Comment=f"run 12; {OPTED_IN}")
    scene.follow(70)
    assert results(scene) == [("requeue", "refused"), ("requeue", "done")]


def test_the_last_task_of_an_array_is_not_taken_for_the_whole_array(paged, slurm):
    paged(columns={"ArrayTaskID": "3"}).follow(30)
    assert slurm.calls == [["scontrol", "requeue", "7_3"]]


@pytest.mark.parametrize(("can_requeue", "calls"), [("1", [REQUEUE]), ("0", [["scancel", "7"]])])
def test_with_both_it_cancels_only_what_cannot_be_requeued(paged, slurm, can_requeue, calls):
    scene = paged(actions=("requeue", "cancel"), columns={"Requeue": can_requeue})
    slurm.fail("squeue")
    scene.follow(30)
    assert "Unable to contact" in scene.actions[0].reason
    slurm.fail()
    scene.follow(150)
    assert slurm.calls == calls


def test_a_failed_action_is_stored_and_not_tried_again(paged, slurm):
    scene = paged()
    slurm.fail("scontrol")
    scene.follow(30)
    slurm.fail()
    scene.follow(150)
    assert (slurm.calls, results(scene)) == ([], [("requeue", "failed")])


def test_evidence_that_grew_old_while_the_scheduler_was_asked_is_not_acted_on(paged, slurm):
    scene = paged()
    scene.delay = 25
    scene.follow(30)
    assert slurm.calls == []
    scene.delay = 0
    scene.follow(10)
    assert slurm.calls == [REQUEUE]


def test_a_hung_job_that_takes_anothers_name_is_acted_on_under_its_own_id(tmp_path, slurm):
    victim = running(start=1000, slurm_job="7")
    impostor = stalled(start=1000, name="other", slurm_job="8", env={"NCCL_EXPORTER_JOB": "slurm-7", "SLURM_JOB_ID": "7"})  # fmt: skip
    for job in (victim, impostor):
        slurm.add(job)
    with responding(impostor, tmp_path, {Action.REQUEUE: Slurm((), 5)}) as scene:
        assert scene.key.name == "slurm-7"
        scene.others = [victim]
        victim.run(15)
        scene.page()
        scene.follow(60)
        assert (slurm.calls, [each.reason for each in scene.actions]) == (
            [],
            ["several launches share this job's name"],
        )
        scene.others = []
        scene.follow(20)
    assert slurm.calls == [["scontrol", "requeue", "8"]]


def test_an_allocation_that_holds_a_second_launch_is_left_alone(paged, slurm):
    scene = paged()
    scene.job.add_bystander(scene.job.nodes[0])
    scene.follow(30)
    assert (slurm.calls, [each.reason[:10] for each in scene.actions]) == ([], ["other jobs"])


def test_an_allocation_with_a_node_that_runs_something_else_is_left_alone(paged, slurm):
    scene = paged(columns={"NodeList": "llama-node-[0-1],other-node-0"})
    slurm.add(running(name="other", slurm_job="8"))
    scene.follow(30)
    assert (slurm.calls, [each.reason[:17] for each in scene.actions]) == ([], ["node other-node-0"])


def test_a_restart_waits_a_little_for_a_drain_that_could_not_be_planned(paged, slurm):
    scene = paged(break_port, actions=("drain", "requeue"))
    slurm.fail("sinfo")
    scene.follow(40)
    slurm.fail()
    scene.follow(10)
    assert [call[1] for call in slurm.calls] == ["update", "requeue"]


@pytest.mark.parametrize(
    ("strike", "what"), [(break_port, "mlx5_0 port 1"), (break_gpu_and_halt, "GPU 1 reported Xid 119")]
)
def test_a_node_that_broke_down_is_drained_first_even_if_the_job_has_not_opted_in(paged, slurm, strike, what):
    scene = paged(strike, actions=("requeue", "drain"), columns={"Comment": ""})
    scene.follow(30)
    [[*command, reason]] = slurm.calls
    assert command == ["scontrol", "update", "NodeName=llama-node-1", "State=DRAIN"]
    assert reason.startswith(f"Reason=nccl-exporter: {what}")


@pytest.mark.parametrize(
    ("strike", "columns", "reason"),
    [
        (lambda job: job.halt(5), {}, "no node's hardware"),
        (break_port, {"state": "draining"}, "out of service already"),
        (break_port, {"NodeList": "elsewhere"}, "no single node"),
    ],
)
def test_a_node_is_otherwise_left_alone(paged, slurm, strike, columns, reason):
    scene = paged(strike, actions=("drain",), columns=columns)
    scene.follow(30)
    assert (slurm.calls, [reason in each.reason for each in scene.actions]) == ([], [True])


def test_a_jobs_budget_stops_it_for_the_rest_of_the_hour(paged, slurm):
    scene = paged()
    for _ in range(3):
        scene.follow(40)
        restart(scene.job)
        slurm.change(StartTime=str(int(scene.job.now)))
        scene.follow(20)
        scene.job.halt(5)
    assert [each.reason for each in scene.actions[2:]] == ["this job's budget of 2 an hour is spent"]
    scene.store.transact(lambda db: scene.counters.read(db, journal.Budget(2, 10), scene.job.now))
    spent = scene.counters.registry.get_sample_value
    assert [spent("nccl_responder_budget_spent", {"scheduler_job": job}) for job in ("Slurm job 7", "")] == [1, 0]
    scene.job.run(3600, tick=5)
    scene.follow(30)
    assert slurm.calls == [REQUEUE] * 3


def test_a_crash_in_the_middle_of_an_action_never_repeats_it(tmp_path):
    class Crashing:
        tries = 0

        async def plan(self, action, case):
            return [Step("job 7", self.take, once="job 7")]

        async def take(self):
            self.tries += 1
            raise MemoryError

    job, scheduler = stalled(start=1000, slurm_job="7"), Crashing()
    with responding(job, tmp_path, {Action.REQUEUE: scheduler}) as scene:
        scene.page()
        with pytest.raises(MemoryError):
            scene.follow(30)
    with responding(job, tmp_path, {Action.REQUEUE: scheduler}) as scene:
        scene.store.transact(lambda db: journal.mark_interrupted(db, job.now + 1))
        scene.follow(100)
        job.resume()
        scene.follow(20)
        job.halt(6)
        scene.follow(60)
        assert (scheduler.tries, results(scene)) == (1, [("requeue", "interrupted"), ("requeue", "refused")])


def test_a_silence_stops_every_action_until_it_is_lifted(paged, slurm):
    scene = paged(break_port, actions=("drain", "requeue"))
    scene.is_silenced = True
    scene.follow(200)
    assert (slurm.calls, results(scene)) == ([], [("drain", "refused"), ("requeue", "refused")])
    scene.is_silenced = False
    scene.follow(70)
    assert REQUEUE in slurm.calls


def test_a_node_that_sinfo_leaves_out_may_be_running_other_work(paged, slurm):
    scene = paged(columns={"NodeList": "llama-node-0,llama-node-1,hidden"})
    scene.follow(60)
    assert (slurm.calls, "does not list node hidden" in scene.actions[0].reason) == ([], True)


@pytest.mark.parametrize(
    ("open_mode", "appends", "errors", "moved"),
    [
        ("", 0, "/my logs/7.out.restart1", ["StdOut=/my logs/7.out.restart2"]),
        ("t", 1, "/7.err", ["StdOut=/my logs/7.out.restart2", "StdErr=/7.err.restart2"]),
        ("", 0, "/dev/null", ["StdOut=/my logs/7.out.restart2"]),
        ("a", 0, "", []),
        ("", 1, "", []),
    ],
)
def test_a_job_that_would_empty_its_log_is_given_another(paged, slurm, open_mode, appends, errors, moved):
    scene = paged(env={"SLURM_OPEN_MODE": open_mode})
    slurm.on_requeue(appends, State="PENDING", RestartCnt="2", StdOut="/my logs/7.out.restart1", StdErr=errors)
    scene.follow(60)
    assert [call[-1] for call in slurm.calls] == ["7", *moved, "StartTime=now"]


def test_a_scheduler_that_hangs_holds_up_no_look_and_no_thread_that_records(tmp_path, monkeypatch):
    released, seen = threading.Event(), []

    def hang(*_):
        if not released.wait(120):
            seen.append("the recording waited for the scheduler")
            released.set()
        raise SqueueError("no answer")

    def script(scene):
        # More questions than asyncio's own pool ever has threads.
        others = [asyncio.ensure_future(scheduler.plan(Action.REQUEUE, None)) for _ in range(40)]
        for each in others:
            each.add_done_callback(lambda done: done.exception())
        yield from range(8)
        scene.job.resume()
        yield from range(3)
        seen.extend(each.outcome for each in scene.incidents)
        scene.alerts = set()
        released.set()

    monkeypatch.setattr(slurm_actions.Slurm, "_plan", hang)
    scheduler = Slurm((), 0)
    with responding(stalled(start=1000, slurm_job="7"), tmp_path, {Action.REQUEUE: scheduler}, interval=1e-9) as scene:
        scene.follow_by_itself(script(scene))
    assert seen == ["recovered"]
