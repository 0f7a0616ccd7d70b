"""Simulated jobs through the shipped rules: wrong clocks, other sizes, survived errors, and who is woken."""

import pytest
from msgspec.structs import replace

from lab.prometheus import rule_files, tuned_rules
from lab.simulation import replay
from lab.simulation.incidents import scrape_of
from lab.simulation.inspected import whole
from lab.simulation.job import Job
from lab.simulation.schedule import Layout
from nccl_exporter.blame import Status
from nccl_exporter.events.logs import Cause, Exit, Fault, Role, Severity
from nccl_exporter.events.schedulers import PodsSeen
from rules.sharding import PAGING_METRICS, WARNING_METRICS

NAMED = "group by (rank) (max_over_time(nccl_rank:suspect:info[1h]))"
FIRED = 'group by (alertname, severity, follows, owner, queue) (max_over_time(ALERTS{alertstate="firing"}[1h]))'


class Story:
    def __init__(self, ranks=8):
        self.job, self.scrapes = Job(Layout(dp=ranks), per_node=4, start=100), {}
        self.job.has_new_kernel = True

    def run(self, seconds):
        for _ in range(seconds):
            self.job.run(1)
            for node in self.job.nodes if self.job.now % 15 == 0 else ():
                scrape = scrape_of(node, PAGING_METRICS | WARNING_METRICS) if node.reachable else {}
                self.scrapes.setdefault(node.name, {})[int(self.job.now)] = scrape

    def log(self, rank, event):
        node = self.job.workers[rank].node
        node.state.apply(self.job.logged(node, event), node.instant(self.job.now))

    def ask(self, query, rules=None):
        series, rules = list(replay.input_series(self.scrapes)), rules or rule_files()
        found = replay.ask(series, {"it": query}, int(self.job.now), rule_files=rules)
        return sorted(" ".join(value for key, value in labels.items() if key != "question") for labels, _ in found)


@pytest.mark.parametrize("errors", [(0, -4), (30, 0), (-15, 15)])
def test_a_wrong_clock_does_not_make_a_victim_the_first_to_exit(errors):
    story = Story()
    for node, error in zip(story.job.nodes, errors, strict=True):
        node.clock_error = error
    story.run(60)
    story.job.kill(1, exit_code=1)
    story.job.kill(6, after=3, exit_code=1)
    story.run(70)
    assert story.ask(NAMED) == ["1"]


NAMED_NOW = "group by (rank) (nccl_rank:suspect:info)"


def killed_and_forgotten():
    story = Story(12)
    story.run(60)
    story.job.kill(1)
    story.run(45)
    story.job.nodes[0].restart_exporter()
    story.run(60)
    return story


def test_a_killed_rank_stays_named_when_its_exporter_restarts():
    assert killed_and_forgotten().ask(NAMED_NOW) == ["1"]


def test_a_forgotten_exit_is_not_kept_once_another_node_is_lost():
    story = killed_and_forgotten()
    story.job.nodes[2].reachable = False
    story.run(30)
    assert story.ask(NAMED_NOW) == []


def test_a_forgotten_exit_is_not_blamed_for_the_next_attempts_stall():
    story = killed_and_forgotten()
    story.job.launch(story.job.nodes)
    story.job.hold_start(None)
    story.run(90)
    assert story.ask(NAMED_NOW) == []


PAGED = 'group by (alertname) (max_over_time(ALERTS{alertname="NcclJobStalled"}[1h]))'


def in_a_debugger_out_of_sight(lost_node, seconds):
    story = Story(12)
    story.run(60)
    story.job.halt(1, doing="debugger")
    story.run(45)
    story.job.nodes[lost_node].reachable = False
    story.run(seconds)
    return story


@pytest.mark.parametrize("lost_node", [0, 2])
def test_a_debugger_still_excuses_the_job_while_a_daemon_is_down(lost_node):
    story = in_a_debugger_out_of_sight(lost_node, 400)
    story.job.nodes[lost_node].restart_exporter()
    story.job.nodes[lost_node].reachable = True
    story.run(120)
    assert story.ask(PAGED) == []


def test_a_debugger_whose_node_never_comes_back_does_not_excuse_the_job_for_ever():
    assert in_a_debugger_out_of_sight(0, 17 * 60).ask(PAGED) == ["NcclJobStalled"]


@pytest.mark.parametrize(("per_node", "hidden"), [(4, (0, 1)), (2, ()), (3, (0,))])
def test_two_jobs_of_one_size_under_one_name_are_told_whatever_their_layouts(per_node, hidden):
    ours, theirs = Story(12), Story(12)
    theirs.job = Job(Layout(dp=12), per_node=per_node, start=100, node_names=[f"other-{n}" for n in range(6)])
    for number in hidden:
        theirs.job.nodes[number].reachable = False
    ours.run(45)
    theirs.run(45)
    assert ours.ask("group(nccl_job:mixed_worlds:info)") == []
    ours.scrapes |= theirs.scrapes
    assert ours.ask("group by (training_job) (nccl_job:mixed_worlds:info)") == ["llama"]


def test_a_node_tells_the_order_of_calls_only_where_another_node_could_oppose_it():
    job = Job(Layout(tp=4, dp=2), per_node=4)
    job.lookahead = 1000
    job.run(20)
    job.halt(0)
    job.run(20)
    orders = [dict(labels) for _, labels in scrape_of(job.nodes[1], {"nccl_waiting_call_order"})]
    groups = {order[side].split()[-1][:2] for order in orders for side in ("one", "other")}
    assert groups == {"0", "dp"}


def test_after_a_restart_with_fewer_ranks_every_rank_is_in_sight():
    story = Story(16)
    story.run(30)
    for rank in range(16):
        story.job.kill(rank)
    story.run(6)
    story.job.launch(story.job.nodes[:2], Layout(dp=8))
    story.run(40)
    story.job.block_driver(5)
    story.run(60)
    assert story.ask(NAMED) == ["5"]


def raises(rank):
    return Fault(cause=Cause.APPLICATION_ERROR, role=Role.ORIGIN, severity=Severity.ERROR, rank=rank, summary="OSError")


def test_an_exception_that_every_rank_outlasts_is_no_failure_even_when_they_later_pause():
    story = Story()
    story.run(60)
    story.log(5, raises(5))
    story.run(60)
    story.job.halt_unseen(None, others="busy")
    story.run(90)
    assert (story.ask(FIRED), whole(story.job).status) == ([], Status.PAUSED)
    assert not story.job.nodes[1].snapshot.jobs[0].log.failure


def test_a_crash_warns_and_the_attempt_after_it_ends_well():
    story = Story()
    story.run(60)
    story.log(5, raises(5))
    for rank in range(8):
        story.job.kill(rank, exit_code=1)
    story.run(1)
    story.job.launch(story.job.nodes)
    story.run(1)
    story.log(5, Exit(rank=5, code=1))  # The launcher's line is read once the next attempt has started.
    story.run(20)
    story.job.has_new_kernel = False
    for rank in range(8):
        story.job.kill(rank, exit_code=None)
    story.run(40)
    assert (story.ask(FIRED), whole(story.job).status) == (["NcclJobFailed warning"], Status.ENDED)


@pytest.mark.parametrize(("fewest", "severity"), [(8, "critical"), (9, "warning")])
def test_a_page_keeps_its_owner_queue_and_severity_when_the_nodes_go(tmp_path, fewest, severity):
    story = Story()
    story.run(5)
    for node in story.job.nodes:
        pods = tuple(replace(pod, owner="vision", queue="batch") for pod in node.state.pods.values())
        node.state.apply(PodsSeen(pods), node.instant(story.job.now))
    story.run(30)
    story.job.halt(5)
    story.run(60)
    for node in story.job.nodes:
        node.reachable = False
    story.run(200)
    assert story.ask(FIRED, tuned_rules(tmp_path, page_min_gpus=fewest)) == [
        f"NcclJobStalled vision batch {severity}",
        "NcclRankStalled vision batch info",
        "NcclRanksUnreachable vision batch warning",
    ]
