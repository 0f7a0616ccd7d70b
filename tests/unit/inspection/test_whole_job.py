import json
import re

import pytest
from msgspec.structs import replace

from lab.log_lines import OOM, raised, scan, steps
from lab.simulation.faults import HARMLESS
from lab.simulation.incidents import FAULTS, stalled_job
from lab.simulation.inspected import answers, whole
from lab.simulation.job import Job
from lab.simulation.node import USED_PORT, Node
from lab.simulation.schedule import Layout
from nccl_exporter.blame import JobEvidence, Status, judge
from nccl_exporter.events.files import LogRead
from nccl_exporter.events.probe import Frame
from nccl_exporter.events.schedulers import Pod, PodsSeen
from nccl_exporter.inspection.clocks import Timed, on_one_clock
from nccl_exporter.inspection.stack_tree import WORKER, stack_tree
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.wait_graph import wait_graph
from nccl_exporter.outputs.inspected import as_html, as_json, as_text, findings
from tests.support.inspected import running, stalled


@pytest.mark.parametrize("seed", range(3 * len(FAULTS)))
def test_every_incident_gets_the_judges_verdict_and_no_missing_node_adds_a_suspect(seed):
    incident, job = stalled_job(seed)
    seen, verdict = whole(job), judge(JobEvidence.join(*job.evidence_by_node()))
    assert (seen.verdict.suspects, seen.verdict.broken_node) == (verdict.suspects, verdict.broken_node)
    assert set(seen.verdict.suspects) <= incident.may_be_named
    is_too_early = incident.fault in ("dead_socket", "all_spin")  # It has stood still for 20 s.
    assert seen.status is (Status.PAUSED if is_too_early else Status.STALLED) or incident.fault in HARMLESS
    assert as_text.one_job(seen).count("\n") < 50
    assert json.loads(as_json.one_job(seen))["suspect_ranks"] == list(verdict.suspects)
    assert as_html.one_job(seen).count(' suspect" title=') == len(verdict.suspects)
    for missing in job.nodes:
        partial = whole(job, [node for node in job.nodes if node is not missing])
        assert set(partial.verdict.suspects) <= set(verdict.suspects)
        assert partial.verdict.broken_node in ("", verdict.broken_node)


def test_a_stall_fits_one_screen_with_the_suspect_first():
    assert as_text.one_job(whole(stalled(layout=(1, 1, 8)))).splitlines() == [
        "STALLED research/llama: rank 5 on llama-node-1 is stuck",
        "Rank 5 on llama-node-1 (pod llama-1, pid 1005, GPU-llama-node-1-1) is stuck at data.py:42 in next_batch.",
        "The fault looks like the job's.",
        "Stalled for 15 s. The watchdog fires in 9m 45s.",
        "Step 4, at 3.46 s a step.",
        "Ranks: 7 waiting, 1 stuck.",
        "Threshold: 10 s without progress; NCCL_EXPORTER_STALL_AFTER changes it. It is not muted.",
        "",
        "Who waits for whom",
        "  ranks 0-4,6-7 wait for rank 5 in all_reduce (256 Float), number 5 of group dp-0-0, at model.py:31 in all_reduce",
        "",
        "Stacks, the rarest first",
        "  rank 5  <- suspect",
        "  |   next_batch (/app/data.py:42)",
        "  ranks 0-4,6-7",
        "  |   train_step (/app/train.py:88)",
    ]


def test_a_running_job_with_no_profiles_gets_its_progress_and_the_rank_that_waits_least():
    job = running()
    job.straggler = 6
    job.run(130)
    seen = whole(job)
    text = as_text.one_job(seen)
    assert (seen.status, seen.verdict.suspects) == (Status.RUNNING, ())
    assert f"Step {seen.step}, at " in text
    assert "Rank 6 on llama-node-1 waits least for the others: 25% of its time" in text
    assert "Its pace is not measured." in text


def test_ranks_out_of_sight_are_listed_and_never_suspects():
    job = stalled()
    seen = whole(job, job.nodes[:1])
    assert (seen.status, seen.verdict.suspects, seen.unseen_ranks) == (Status.STALLED, (), [4, 5, 6, 7])
    assert "ranks 4-7: on no node that answered" in as_text.one_job(seen)


def test_a_silent_part_of_a_job_is_not_called_healthy():
    job = stalled(layout=(1, 1, 8), per_node=1)
    assert whole(job, job.nodes[5:6]).status is Status.UNKNOWN


def test_the_watchdog_counts_down_from_the_jobs_own_timeout():
    job = stalled(timeout=120.0)
    assert whole(job).watchdog == (pytest.approx(105, abs=1), False)
    job.run(120)
    assert "The watchdog is overdue." in as_text.one_job(whole(job))


@pytest.mark.parametrize("fault", ["halt", "kill", "hang_gpu", "mismatch"])
def test_each_wait_leads_to_the_suspect(fault):
    seen = whole(stalled(lambda job: getattr(job, fault)(5), layout=(4, 2, 2), timed=True))
    rows, reached = wait_graph(seen), {5}
    for row in rows:
        assert row.awaited & reached or row.ranks == {5}, row
        reached |= row.ranks
    assert reached == set(range(16))


def test_hardware_is_told_with_its_time():
    job = running()
    job.nodes[0].port_errors[USED_PORT] += 1
    job.run(200)
    job.hang_network(5)
    job.nodes[1].port_errors[USED_PORT] += 1
    job.run(15)
    seen = whole(job)
    timely, old = findings.hardware_events(seen)
    assert (seen.verdict.nodes, seen.verdict.suspects) == (("llama-node-1",), ())
    assert re.fullmatch("llama-node-1: mlx5_0 .* as the stall began", timely)
    assert re.fullmatch("llama-node-0: mlx5_0 .* at another time than the stall", old)


def test_a_node_that_is_asked_twice_counts_once():
    job = stalled()
    seen = whole(job, job.nodes * 2)
    assert (seen.verdict.suspects, len(seen.parts)) == ((5,), 2)


def test_a_node_of_an_earlier_attempt_is_set_aside():
    job = running()
    for rank in range(8):
        job.kill(rank)
    job.run(5)
    job.launch([job.nodes[0], job.add_node()])
    job.run(20)
    seen = whole(job)
    assert (seen.status, seen.verdict.suspects) == (Status.RUNNING, ())
    assert findings.out_of_sight(seen) == ["llama-node-1: set aside, as it holds an earlier attempt"]


def test_two_launches_under_one_name_get_no_suspect():
    first, second = stalled(), stalled(lambda job: job.halt(2))
    others = [replace(node, node=f"other-{node.node}") for node in answers(second.nodes)]
    [seen] = jobs_of([*answers(first.nodes), *others], (), first.now)
    assert seen.verdict.suspects == ()
    assert "Several launches share this name" in as_text.one_job(seen)


def test_the_stalled_jobs_are_listed_first():
    nodes = answers([*running(name="a").nodes, *stalled(name="z").nodes])
    assert [(job.title, job.status) for job in jobs_of(nodes, (), 0)] == [
        ("research/z", Status.STALLED),
        ("research/a", Status.RUNNING),
    ]


def test_stacks_merge_into_a_tree_with_the_rarest_branch_first():
    main, step, reduce, load, read = (Frame("train.py", name, 1) for name in ("main", "step", "reduce", "load", "read"))
    stacks = {3: {"frames": (step, main)}, 5: {"frames": (load, main), "worker_frames": (read,)}}
    seen = whole(stalled())
    seen.ranks = {n: replace(rank, **stacks.get(n, {"frames": (reduce, step, main)})) for n, rank in seen.ranks.items()}
    assert list(stack_tree(seen)) == [
        (0, list(range(8)), (main,)),
        (1, [5], (load, WORKER, read)),
        (1, [0, 1, 2, 3, 4, 6, 7], (step,)),
        (2, [0, 1, 2, 4, 6, 7], (reduce,)),
    ]


def test_a_wrong_clock_does_not_make_the_victims_exit_the_first():
    job = Job(Layout(1, 1, 12), per_node=4, start=100.0)
    job.nodes[0].clock_error = -6
    job.run(20)
    job.kill(5), job.kill(1, after=2.5, exit_code=1)
    job.run(15)
    [seen] = jobs_of(on_one_clock([Timed(node, 7.0, 7.01) for node in answers(job.nodes)]), (), 0)
    [uncorrected] = jobs_of(answers(job.nodes), (), 0)
    assert (uncorrected.verdict.suspects, seen.verdict.suspects) == ((1,), (5,))


def test_a_slow_answer_is_not_taken_for_a_wrong_clock():
    nodes = answers(stalled(layout=(1, 1, 12)).nodes)
    assert on_one_clock([Timed(node, 7.0, end) for node, end in zip(nodes, (7.0, 7.0, 11.0), strict=True)]) == nodes


def test_a_nodes_log_does_not_name_a_victim_of_an_earlier_silent_death():
    job = running()
    for rank in range(8):
        job.kill(rank, after=0 if rank >= 4 else 16, logged=rank == 0)
    job.run(20)
    assert whole(job).verdict.suspects in ((), (4, 5, 6, 7))
    assert whole(job).evidence.failures


def test_a_job_that_finishes_after_a_restart_has_not_failed():
    job = running()
    for rank in range(8):
        job.kill(rank, logged=True)
    job.run(5)
    job.launch(job.nodes)
    job.run(40)
    job.random.choice = lambda options: options[-1]  # Each is reaped before its code is read.
    for rank in range(8):
        job.kill(rank, exit_code=0)
    job.run(5)
    assert whole(job).status is Status.ENDED


def with_only_logs(*logs):
    """Each is a node's, with the time at which it was written."""
    nodes = [Node(f"node-{number}") for number in range(len(logs))]
    for node, (text, time) in zip(nodes, logs, strict=True):
        path = f"/var/log/pods/research_{node.name}_{node.name[-1] * 8}/main/0.log"
        pods = PodsSeen((Pod(node.name[-1] * 8, "research", node.name, "llama"),))
        for line in text.splitlines(keepends=True):
            node.observe([pods, LogRead(path, (1, 1), tuple(scan(line)))], time)
        node.observe([], 1200)
    [job] = jobs_of(answers(nodes), (), 0)
    return job.status


def test_a_job_that_is_seen_only_in_logs():
    crashed = steps(1, 5) + raised(OOM, 2), 1000
    cancelled = steps(1, 5) + "slurmstepd: error: *** JOB 4211 ON n0 CANCELLED AT 1970-01-01T00:16:40 ***\n", 1000
    assert with_only_logs(crashed) is Status.FAILED
    assert with_only_logs(crashed, (steps(1, 500), 1199)) is Status.UNKNOWN
    assert with_only_logs(cancelled) is Status.ENDING


def test_a_slow_start_says_for_how_long_and_where():
    job = Job(Layout(2, 1, 4), per_node=4)
    job.hold_start(None)
    job.run(900, tick=5)
    text = as_text.one_job(whole(job))
    assert re.search("^STARTING.*No progress for 1[45]m.*ranks 0-7 wait in", text, re.DOTALL), text


def test_a_running_job_shows_its_hardware_events():
    job = running()
    job.nodes[1].raise_xid(2, job.now)
    job.run(30)
    assert findings.hardware_events(whole(job)) == ["llama-node-1: GPU 2 reported Xid 119 30 s ago"]


def test_a_job_is_one_though_only_some_daemons_know_its_account():
    nodes = [
        replace(node, jobs=(replace(node.jobs[0], training_namespace=account, slurm_id="4211"),))
        for node, account in zip(answers(stalled().nodes), ("", "physics"), strict=True)
    ]
    assert [(job.title, job.verdict.suspects) for job in jobs_of(nodes, (), 0, "4211")] == [("physics/llama", (5,))]
