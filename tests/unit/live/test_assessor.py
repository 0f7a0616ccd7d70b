"""States, suspects and incidents, from made-up ranks and an injected clock."""

import json
import pickle
from itertools import groupby

import pytest
from msgspec.structs import replace

from lab.simulation.job import Job
from lab.simulation.schedule import Layout
from nccl_exporter.blame.verdict import Status
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.gpus import GpuReading, GpusRead
from nccl_exporter.events.logs import Progress, Timeout
from nccl_exporter.events.probe import Frame, Stack, Work
from nccl_exporter.events.ranks import Activity, Proof, StackTaken
from nccl_exporter.events.schedulers import Pod, PodsSeen
from nccl_exporter.outputs.incidents import incident_line
from tests.support.ranks import ASLEEP, IN_COLLECTIVE, IN_SOME_CALL, USER, Node

PARKED = Activity(work=Work(cpu_seconds=0, io_bytes=0), main_switches=7, main_call="futex")
LOG = (1, 2)
IN_DISPATCHER = Stack(frames=(Frame("/venv/site-packages/torch/_ops.py", "__call__", 9), USER))


def running(count=4, **options):
    node = Node()
    ranks = node.launch(count, **options)
    node.tick(5)
    return node, ranks


def hang(ranks, culprit=2, **options):
    for rank in ranks:
        if rank.number == culprit:
            rank.pause(**options)
        else:
            rank.wait()


def recover(ranks):
    for rank in ranks:
        rank.resume()


def spy(node, rank, stack):
    node.apply(StackTaken(key=rank.process.key, at=node.mono, stack=stack))


def test_a_hang_is_judged_once_the_threshold_has_passed():
    node, ranks = running()
    hang(ranks)
    node.tick(10)
    assert node.states() == ["running"] * 4
    node.tick()
    assert node.states() == ["waiting", "waiting", "stuck", "waiting"]
    metrics = node.scrape()
    assert metrics.by("rank", "nccl_halted_seqnum") == {"2": 5}
    assert metrics.by("group", "nccl_awaited_seqnum") == {"0": 6}
    assert metrics.by("frame", "nccl_halted_info") == {"train.py:17 in main": 1}


def test_a_rank_that_is_behind_in_one_group_and_waits_in_another_is_a_victim():
    node, ranks = running()
    for rank in ranks[2:]:
        rank.groups["tp"] = (5, 5)
    ranks[0].wait(), ranks[1].wait(), ranks[2].pause(), ranks[3].wait("tp")
    node.tick(12)
    assert node.suspects() == (2,)


def test_an_idle_rank_that_nobody_waits_for_is_no_suspect():
    node, ranks = running()
    ranks[0].receive(1), ranks[1].pause(), ranks[2].pause(), ranks[3].receive(0)
    node.tick(12)
    assert node.states() == ["waiting", "stuck", "stuck", "waiting"]
    assert node.suspects() == (1,)


def test_work_makes_a_rank_busy_and_its_quiet_spells_do_not_end_that():
    node, ranks = running()
    hang(ranks, working=True)
    node.tick(30)
    ranks[2].working = False
    node.tick(20)
    assert node.states()[2] == "busy"
    node.tick(20)
    assert node.states()[2] == "stuck"


def test_the_last_seconds_of_a_step_do_not_delay_the_verdict():
    node, ranks = running()
    hang(ranks, working=True)
    node.tick(4)
    ranks[2].working = False
    node.tick(8)
    assert node.states()[2] == "stuck"


@pytest.mark.parametrize(
    ("utilization", "stack", "state"),
    [
        (None, IN_SOME_CALL, "unknown"),
        (1.0, IN_SOME_CALL, "unknown"),
        (0.0, IN_SOME_CALL, "busy"),
        (1.0, replace(IN_SOME_CALL, interpreting=True), "busy"),
    ],
)
def test_on_nccl_a_spinning_cpu_is_not_taken_for_work(utilization, stack, state):
    node, ranks = running(backend="nccl")
    node.apply(GpusRead((GpuReading(index=2, uuid="GPU-2", utilization=utilization, pids=(102,)),)))
    hang(ranks, stack=stack, working=True)
    ranks[2].activity = replace(PARKED, main_call="running")
    node.tick(12)
    assert node.states()[2] == state


@pytest.mark.parametrize(
    ("backend", "stack", "main_call", "fault"),
    [
        ("nccl", IN_SOME_CALL, "sleep", "unknown"),
        ("nccl", IN_SOME_CALL, "other", "unknown"),
        ("nccl", ASLEEP, "sleep", "job"),
        ("nccl", replace(IN_SOME_CALL, words=("recv",)), "socket", "job"),
        ("gloo", IN_SOME_CALL, "other", "job"),
    ],
)
def test_a_rank_stuck_in_a_call_that_may_be_the_drivers_is_not_the_jobs_fault(backend, stack, main_call, fault):
    node, ranks = running(backend=backend)
    node.apply(GpusRead((GpuReading(index=2, uuid="GPU-2", utilization=0.0, pids=(102,)),)))
    hang(ranks, stack=stack)
    ranks[2].activity = replace(PARKED, main_call=main_call)
    node.tick(12)
    assert (node.states()[2], node.suspects()) == ("stuck", (2,))
    assert node.scrape().by("fault", "nccl_halted_info") == {fault: 1}


def test_a_lost_gpu_is_the_suspect_although_its_rank_waits():
    node, ranks = running(backend="nccl")
    node.apply(GpusRead((GpuReading(index=1, uuid="GPU-1", pids=(101,)),)))
    node.tick()
    hang(ranks, culprit=None)
    node.apply(GpusRead((GpuReading(index=1, uuid="GPU-1", lost=True),)))
    node.tick(12)
    assert node.suspects() == (1,)
    assert node.scrape().by("fault", "nccl_halted_info") == {"infrastructure": 1}


def test_uninterruptible_sleep_throughout_is_unresponsive():
    node, ranks = running()
    hang(ranks, stack=IN_SOME_CALL)
    ranks[2].run_state = "D"
    node.tick(12)
    assert (node.states()[2], node.suspects()) == ("unresponsive", (2,))


@pytest.mark.parametrize(("stack", "state"), [(None, "unknown"), (ASLEEP, "stuck"), (IN_COLLECTIVE, "waiting")])
def test_a_rank_that_holds_the_gil_is_judged_by_its_stack_or_not_at_all(stack, state):
    node, ranks = running()
    hang(ranks)
    ranks[2].silent, ranks[2].activity = True, PARKED
    node.tick(8)
    assert [request.pid for request in node.snapshot.stack_requests] == [102]
    if stack:
        spy(node, ranks[2], stack)
    node.tick(4)
    assert node.states()[2] == state


def test_a_stopped_rank_is_named_at_once_and_gets_its_line_when_a_slow_py_spy_answers():
    node, ranks = running()
    hang(ranks)
    ranks[2].silent, ranks[2].run_state = True, "T"
    node.tick(25)
    [job] = node.snapshot.jobs
    assert (node.states()[2], job.verdict.suspects, job.ranks[2].line) == ("unresponsive", (2,), "")
    spy(node, ranks[2], ASLEEP)
    node.tick()
    assert node.snapshot.jobs[0].ranks[2].line == "train.py:17 in main"


def side_thread_states(main, trainer, stack, spy_takes):
    """Each second's state of a silent rank that trains in thread 55. Its first stack comes only after the threshold."""
    node, ranks = running()
    hang(ranks)
    rank, states, asked = ranks[2], [], None
    rank.silent, rank.activity = True, main
    node.tick(12)
    for second in range(20):
        if asked is None and node.snapshot.stack_requests:
            asked = node.mono
        if asked is not None and node.mono - asked >= spy_takes:
            node.apply(StackTaken(key=rank.process.key, at=asked, stack=replace(stack, thread=55)))
            asked = None
        if node.snapshot.quiet_ranks[rank.process.key] == 55:
            rank.activity = replace(trainer(second), thread=55)
        node.tick()
        states.append(node.states()[2])
    return [state for state, _ in groupby(states)]


@pytest.mark.parametrize("spy_takes", [0, 2, 4])
@pytest.mark.parametrize(
    ("main_call", "wakings", "stack", "states"),
    [
        pytest.param("futex", 0, IN_COLLECTIVE, ["unknown", "waiting"], id="it waits"),
        pytest.param("futex", 9, IN_COLLECTIVE, ["unknown"], id="it goes through collectives"),
        pytest.param("sleep", 0, IN_SOME_CALL, ["unknown"], id="only the main thread sleeps"),
    ],
)
def test_a_side_thread_is_not_judged_by_what_the_main_thread_does(main_call, wakings, stack, states, spy_takes):
    def trainer(second):
        return replace(PARKED, main_switches=900 + second * wakings)

    assert side_thread_states(replace(PARKED, main_call=main_call), trainer, stack, spy_takes) == states


def test_a_rank_that_is_stopped_while_it_waits_is_not_the_suspect():
    node, ranks = running()
    hang(ranks)
    node.tick(5)
    ranks[0].stop()
    node.tick(7)
    assert (node.states()[0], node.suspects()) == ("unresponsive", (2,))
    node.restart()
    node.tick(5)
    assert node.suspects() == (2,)


def test_only_the_first_exit_is_a_suspect():
    node, ranks = running()
    ranks[2].exit(), ranks[1].exit(0.1), ranks[0].wait(), ranks[3].wait()
    node.tick(12)
    assert node.suspects() == (2,)
    assert node.scrape().by("rank", "nccl_halted_info").keys() == {"2"}


@pytest.mark.parametrize("seconds", [1, 4])
def test_a_rank_that_is_killed_soon_after_a_stall_has_cleared_is_a_suspect(seconds):
    node, ranks = running()
    hang(ranks)
    node.tick(12)
    recover(ranks)
    node.tick(seconds)
    ranks[0].exit()
    hang(ranks[1:], culprit=None)
    node.tick(12)
    assert node.suspects() == (0,)


def test_a_rank_whose_wait_ends_in_an_error_while_the_others_still_wait_is_not_named():
    node, ranks = running()
    hang(ranks)
    node.tick(12)
    ranks[0].resume()
    node.tick()
    ranks[0].groups["0"] = (5, 5)
    ranks[0].exit()
    node.tick(12)
    assert node.suspects() == (2,)


@pytest.mark.parametrize(("ray", "code", "has_failed"), [(True, 1, False), (True, -9, True), (False, 1, True)])
def test_the_code_with_which_ray_ends_every_worker_is_no_failure(ray, code, has_failed):
    node, ranks = running(ray=ray)
    for rank in ranks:
        rank.exit(code=code)
    node.tick(12)
    assert (node.job.verdict.status is Status.FAILED) == has_failed


def test_two_exits_at_once_name_neither():
    node, ranks = running()
    ranks[2].exit(), ranks[1].exit(), ranks[0].wait(), ranks[3].wait()
    node.tick(12)
    assert node.suspects() == ()


@pytest.mark.parametrize("dies", [True, False])
def test_a_victim_that_times_out_first_is_not_named(dies):
    node, ranks = running()
    hang(ranks)
    ranks[0].groups["0"] = (5, 5)
    ranks[0].wait(timeout=20)
    node.tick(20)
    ranks[0].resume()  # Gloo counts the failed operation as completed.
    node.tick()
    ranks[0].groups["0"] = (5, 5)
    ranks[0].exit() if dies else ranks[0].pause()
    node.tick(15)
    assert node.suspects() == (2,)


@pytest.mark.parametrize(("world", "suspects"), [(4, (1,)), (16, ())])
def test_a_mismatch_names_the_odd_rank_only_against_a_majority_of_the_whole_group(world, suspects):
    node, ranks = running(world=world)
    for rank in ranks:
        rank.wait(op="broadcast" if rank.number == 1 else "all_reduce")
    node.tick(12)
    assert (node.job.verdict.stall_cause, node.suspects()) == ("mismatch", suspects)


def test_an_operation_that_could_not_be_seen_is_no_mismatch():
    node, ranks = running()
    for rank in ranks:
        rank.wait(op="unknown" if rank.number == 1 else "all_reduce")
    node.tick(12)
    assert (node.job.verdict.stall_cause, node.suspects()) == ("unknown", ())


def test_a_cycle_is_reported_and_names_nobody():
    node, ranks = running(2)
    for rank in ranks:
        rank.groups["b"] = (5, 5)
    ranks[0].wait("0"), ranks[1].wait("b")
    node.tick(12)
    assert (node.job.verdict.stall_cause, {side.ranks for side in node.job.verdict.sides}, node.suspects()) == (
        "cycle",
        {(0,), (1,)},
        (),
    )


def test_a_daemon_that_cannot_see_its_ranks_reports_no_stall():
    node, _ = running()
    node.ranks.clear()
    node.tick(30)
    assert (node.states(), node.job.is_stalled) == (["unknown"] * 4, False)


def test_a_probe_known_by_its_file_alone_that_falls_silent_is_unknown():
    node, ranks = running(proof=Proof.PROBE_FILE, pid=None)
    hang(ranks)
    ranks[2].silent = True
    node.tick(30)
    assert (node.states()[2], node.suspects()) == ("unknown", ())


@pytest.mark.parametrize("step", [-86400, 86400])
def test_a_step_of_the_wall_clock_changes_nothing(step):
    node, ranks = running()
    node.wall_offset += step
    node.tick(20)
    assert node.states() == ["running"] * 4
    hang(ranks)
    node.tick(12)
    assert node.suspects() == (2,)
    assert node.incidents[0].seconds == pytest.approx(11, abs=0.1)


def test_a_pause_raises_the_threshold_once_it_has_come_twice_and_only_up_to_the_cap():
    node, ranks = running()
    thresholds = []
    for pause in (19, 19, 99, 99):
        hang(ranks)
        node.tick(pause)
        recover(ranks)
        node.tick(2)
        thresholds.append(node.job.threshold)
    assert thresholds == [10, 30, 30, 60]


def test_a_job_may_ask_for_longer_or_opt_out_and_its_pod_has_the_last_word():
    node, _ = running(env={"NCCL_EXPORTER_STALL_AFTER": "5m", "NCCL_EXPORTER_PAGING": "false"}, pod_uid="u")
    assert (node.job.threshold, node.job.paging) == (300, False)
    node.apply(PodsSeen((Pod("u", "team", "p", stall_after=45),)))
    node.tick()
    assert node.job.threshold == 45


def test_ranks_of_a_deleted_pod_are_terminating_for_good():
    node, ranks = running(pod_uid="u")
    node.apply(PodsSeen((Pod("u", "team", "p", deleting=True),)))
    ranks[0].exit()
    hang(ranks[1:])
    node.tick(20)
    assert (node.states(), node.job.is_stalled) == (["terminating"] * 4, False)
    assert node.scrape().value("nccl_job_live_ranks") == 0


def test_a_suspended_slurm_job_is_terminating():
    node, ranks = running(slurm_id="42")
    for rank in ranks:
        rank.stop()
        rank.activity = replace(PARKED, launcher_stopped=True)
    node.tick(12)
    assert node.states() == ["terminating"] * 4


def test_stall_recover_stall_is_two_incidents_and_their_cost_outlives_the_job():
    node, ranks = running()
    for culprit in (2, 0):
        hang(ranks, culprit)
        node.tick(20)
        recover(ranks)
        node.tick(5)
    records = [json.loads(incident_line(incident, "node-a")) for incident in node.incidents]
    assert [(r["event"], r["suspect_ranks"], r["outcome"]) for r in records] == [
        ("stall_opened", [2], None),
        ("stall_closed", [2], "recovered"),
        ("stall_opened", [0], None),
        ("stall_closed", [0], "recovered"),
    ]
    assert records[1]["evidence"] == [
        "waiting in all_reduce 6 of group 0: ranks 0-1,3",
        "rank 2 is stuck at train.py:17 in main",
    ]
    for rank in list(ranks):
        rank.exit()
    node.tick(901)
    assert node.snapshot.jobs == ()
    assert node.scrape().value("nccl_stalled_gpu_seconds_total", cause="stuck") == pytest.approx(2 * 4 * 20)


def test_a_node_does_not_name_its_own_first_exit_while_an_earlier_one_may_be_out_of_sight():
    for seed in range(20):
        job = Job(Layout(1, 1, 8), per_node=4, seed=seed)
        job.run(20)
        job.kill(0)
        job.kill(5, after=1, exit_code=1)
        job.run(20)
        assert [set(node.snapshot.jobs[0].verdict.suspects) - {0} for node in job.nodes] == [set(), set()]


@pytest.mark.parametrize(
    ("op", "shape"), [("all_reduce", "64 BFloat16"), ("reduce", "65 Half"), ("_all_gather_base", "65 Half")]
)
def test_another_type_or_size_is_a_mismatch(op, shape):
    node, ranks = running()
    for rank in ranks:
        rank.wait(op=op, shape=shape if rank.number == 1 else "64 Half")
    node.tick(12)
    assert (node.job.verdict.stall_cause, node.suspects()) == ("mismatch", (1,))


def test_an_older_probes_size_in_bytes_is_no_mismatch_with_a_newer_ones():
    node, ranks = running()
    for rank in ranks:
        rank.wait(shape="128 bytes" if rank.number == 1 else "64 Half")
    node.tick(12)
    assert node.job.verdict.stall_cause == "unknown"


def test_assessing_changes_nothing_in_the_state():
    node, ranks = running(backend="nccl")
    node.apply(GpusRead((GpuReading(index=2, uuid="GPU-2", pids=(102,)),)))
    node.state.gpus.view()
    hang(ranks)
    for _ in range(1000):
        node.mono += 1
        node.apply(*(rank.report() for rank in node.ranks))
        before = pickle.dumps(node.state)
        stalled = any(job.is_stalled for job in node.assessor.assess(node.now).snapshot.jobs)
        assert pickle.dumps(node.state) == before
        for rank in list(node.ranks) if stalled else ():
            rank.exit()
    assert node.ranks == []


@pytest.mark.parametrize(("memory", "uuid"), [((5, 60_000, 5), "GPU-1"), ((5, 5, 5), "")])
def test_a_rank_with_a_context_on_every_gpu_is_given_the_one_with_its_memory_or_none(memory, uuid):
    node, _ = running(1, backend="nccl")
    readings = [
        GpuReading(index=n, uuid=f"GPU-{n}", pids=(100,), process_memory_bytes={100: size})
        for n, size in enumerate(memory)
    ]
    node.apply(GpusRead(tuple(readings)))
    node.tick()
    assert node.job.ranks[0].gpu_uuid == uuid


@pytest.mark.parametrize(
    ("stack", "state"),
    [(IN_SOME_CALL, "busy"), (replace(IN_SOME_CALL, launching=True), "unknown"), (IN_DISPATCHER, "unknown")],
)
def test_a_rank_that_may_be_making_a_communicator_is_not_busy(stack, state):
    node, ranks = running(backend="nccl")
    node.apply(GpusRead((GpuReading(index=2, uuid="GPU-2", utilization=0, pids=(102,)),)))
    hang(ranks, stack=stack, working=True)
    ranks[2].activity = replace(PARKED, main_call="running")
    node.tick(12)
    assert node.states()[2] == state


@pytest.mark.parametrize("how", ["its timeout passes", "a timeout is logged"])
@pytest.mark.parametrize(("goes_on", "outcome"), [(1, "ended"), (10, "recovered")])
def test_the_counters_move_once_more_at_an_abort_which_is_no_recovery(how, goes_on, outcome):
    node, ranks = running(logs=(LOG,))
    ranks[2].pause()
    victims = [ranks[0], ranks[1], ranks[3]]
    for rank in victims:
        rank.wait(timeout=30 if how == "its timeout passes" else None)
    node.tick(30)
    if how == "a timeout is logged":
        node.apply(LogRead("/job.log", LOG, (Timeout(rank=0, group_rank=0, seq=6),)))
    recover(victims)
    node.tick(goes_on)
    for rank in ranks:
        rank.exit()
    node.tick(2)
    assert [incident.outcome for incident in node.incidents] == [None, outcome]


def passive(step_every=1, steps=5, **options):
    node = Node()
    ranks = node.launch(4, probe=False, logs=(LOG,), **options)
    for step in range(1, steps + 1):
        node.tick(step_every)
        node.apply(LogRead("/job.log", LOG, (Progress(step=step),)))
    for rank in ranks:
        rank.activity = PARKED
    return node, ranks


@pytest.mark.parametrize(
    ("stack", "call", "fault"),
    [(IN_SOME_CALL, "other", "unknown"), (IN_SOME_CALL, "file", "job"), (ASLEEP, "sleep", "job")],
    ids=["an ioctl", "a read", "a sleep"],
)
def test_without_the_probe_a_rank_that_may_be_stuck_in_the_driver_is_not_put_down_to_the_job(stack, call, fault):
    node, ranks = passive(backend="nccl")
    gpus = (GpuReading(index=n, uuid=f"GPU-{n}", utilization=float(n != 2), pids=(100 + n,)) for n in range(4))
    node.apply(GpusRead(tuple(gpus)))
    ranks[2].activity = replace(PARKED, main_call=call)
    node.tick(8)
    for rank in ranks:
        spy(node, rank, stack if rank.number == 2 else IN_COLLECTIVE)
    node.tick(10)
    assert (node.suspects(), node.states()[2], node.job.verdict.fault) == ((2,), "stuck", fault)


def spy_on_a_hang(node, ranks):
    node.tick(8)
    for rank in ranks:
        spy(node, rank, ASLEEP if rank.number == 2 else IN_COLLECTIVE)
    node.tick(4)


@pytest.mark.parametrize("step", [-7200, 7200])
def test_a_step_of_the_wall_clock_neither_blinds_a_job_with_no_probe_nor_puts_its_start_after_its_progress(step):
    node, ranks = passive()
    node.wall_offset += step
    spy_on_a_hang(node, ranks)
    assert (node.states(), node.suspects()) == (["waiting", "waiting", "stuck", "waiting"], (2,))
    assert {rank.last_progress - rank.started for rank in node.job.ranks} == {5}


def test_with_no_probe_steps_are_the_progress_and_stacks_tell_who_waits():
    node, ranks = passive()
    spy_on_a_hang(node, ranks)
    assert (node.states(), node.suspects()) == (["waiting", "waiting", "stuck", "waiting"], (2,))


def test_with_no_probe_and_unreadable_logs_nothing_is_known():
    node, ranks = passive()
    node.logs_up = False
    spy_on_a_hang(node, ranks)
    assert node.states() == ["unknown"] * 4


def test_a_log_that_is_written_every_five_minutes_sets_its_own_threshold():
    node, _ = passive(step_every=300)
    node.tick(400)
    assert (node.job.threshold, node.states()) == (600, ["running"] * 4)


def test_a_rank_that_is_passing_through_collectives_is_not_waiting():
    node, ranks = passive()
    for second in range(30):
        for rank in ranks:
            rank.activity = replace(PARKED, main_switches=second)
            spy(node, rank, IN_COLLECTIVE)
        node.tick()
    assert not node.job.is_stalled


def test_a_stall_lasts_while_ranks_wait_though_another_pod_of_the_job_is_deleted():
    node, ranks = running(pod_uid="u")
    ranks[3].process = replace(ranks[3].process, pod_uid="v")
    node.apply(PodsSeen((Pod("u", "team", "p"), Pod("v", "team", "q"))))
    node.tick(2)
    hang(ranks)
    node.tick(20)
    node.apply(PodsSeen((Pod("u", "team", "p"), Pod("v", "team", "q", deleting=True))))
    node.tick(5)
    assert node.states()[3] == "terminating"
    assert node.scrape().select("nccl_waiting_ranks")
    assert [incident.event for incident in node.incidents] == ["stall_opened"]
