"""What must hold of `judge` whatever the incident. Each seed is one simulated job, 20 s into one fault."""

import random
from functools import cache
from itertools import combinations

import pytest
from msgspec.structs import replace

from lab import log_lines
from lab.simulation import aftermath
from lab.simulation.faults import HARMLESS
from lab.simulation.incidents import FAULTS, stalled_job
from lab.simulation.inspected import answers
from nccl_exporter.blame import JobEvidence, Sign, judge
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.wait_graph import separate_calls
from nccl_exporter.inspection.wire import decode_node
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.state.job_log import JobLog

SEEDS = [seed for seed in range(4 * len(FAULTS)) if FAULTS[seed % len(FAULTS)] not in HARMLESS]
incident_of = cache(stalled_job)
pytestmark = pytest.mark.parametrize("seed", SEEDS)


def some_subsets(items, chance):
    every = [subset for size in range(1, len(items)) for subset in combinations(items, size)]
    return chance.sample(every, min(len(every), 30))


def test_hiding_nodes_never_adds_a_suspect(seed):
    incident, job = incident_of(seed)
    parts = job.evidence_by_node()
    whole = judge(JobEvidence.join(*parts))
    assert set(whole.suspects) <= incident.may_be_named
    assert whole.broken_node in ("", incident.broken_node)
    for seen in some_subsets(parts, random.Random(seed)):
        partial = judge(JobEvidence.join(*seen))
        assert set(partial.suspects) <= set(whole.suspects)
        assert partial.broken_node in ("", whole.broken_node)


def renumbered(part, new):
    def wait(each):
        return replace(each, peers=tuple(new[peer] for peer in each.peers))

    ranks = [replace(rank, rank=new[rank.rank], waits=tuple(map(wait, rank.waits))) for rank in part.ranks]
    return replace(part, ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)))


def test_the_order_of_nodes_and_the_numbering_of_ranks_do_not_matter(seed):
    _, job = incident_of(seed)
    parts, chance = job.evidence_by_node(), random.Random(seed)
    verdict = judge(JobEvidence.join(*parts))
    assert judge(JobEvidence.join(*chance.sample(parts, len(parts)))) == verdict
    new = chance.sample(range(len(job.workers)), len(job.workers))
    other = judge(JobEvidence.join(*(renumbered(part, new) for part in parts)))
    assert (other.kind, set(other.suspects)) == (verdict.kind, {new[rank] for rank in verdict.suspects})


def analysed(logs, dumps):
    log = JobLog()
    for node, text in logs.items():
        log_lines.read(text, f"{node}.log", log)
    return set(analyse(log, list(dumps)).verdict.suspects)


def test_dumps_and_logs_give_the_live_suspects_or_fewer_and_together_lose_none(seed):
    incident, job = incident_of(seed)
    evidence = JobEvidence.join(*job.evidence_by_node())
    # Logs and dumps hold no stacks, so they cannot tell a rank that awaits input from one that hangs.
    awaiting = {rank.rank for rank in evidence.ranks if rank.awaits_input}
    live, may_be_named = set(judge(evidence).suspects) | awaiting, incident.may_be_named | awaiting
    logs, dumps = aftermath.logs_of(job), aftermath.dumps_of(job)
    by_logs, by_dumps = analysed(logs, ()), analysed({}, dumps.values())
    # A launcher's log gives exit codes that a daemon may have missed.
    assert by_logs <= (live or incident.may_be_named if "kill" in incident.fault or "lost" in incident.fault else live)
    assert by_dumps <= live
    if incident.fault == "hang":
        assert by_dumps == live == incident.culprits
    some = random.Random(seed).sample(list(dumps.values()), len(dumps) // 2)
    # A left-behind rank's dump shows it waiting, which rightly outweighs its silence until its peers' dumps come.
    assert (set() if incident.fault == "left_behind" else by_logs) <= analysed(logs, some) <= may_be_named
    assert by_logs | by_dumps <= analysed(logs, dumps.values()) <= may_be_named


def test_with_no_credential_the_verdict_is_the_same_and_no_text_is_beyond_the_metrics(seed):
    _, job = incident_of(seed)
    limited = [decode_node(node.evidence(is_limited=True)) for node in job.nodes]
    for node, answer in zip(job.nodes, limited, strict=True):
        scraped = node.scrape()
        for rank in (rank for each in answer.jobs for rank in each.evidence.ranks):
            texts = [rank.line, *(text for wait in rank.waits for text in (wait.line, wait.group_title, wait.shape))]
            assert all(text in scraped for text in texts)
            assert not any((rank.frames, rank.worker_frames, rank.thread_frames, rank.pid, rank.allocation))
    [public], [whole] = jobs_of(limited, (), job.now), jobs_of(answers(job.nodes), (), job.now)

    def told(seen):
        lines = [rank.line for rank in seen.evidence.select(seen.verdict.suspects) if Sign.WAITING not in rank.signs]
        return replace(seen.verdict, sides=[side.ranks for side in seen.verdict.sides]), lines

    assert told(public) == told(whole)
    [both] = jobs_of([*limited, *answers(job.nodes)], (), job.now)
    assert (both.verdict, both.is_limited) == (whole.verdict, False)


def test_every_wait_leads_on_to_a_halted_rank_and_every_side_is_in_the_graph(seed):
    incident, job = incident_of(seed)
    [seen] = jobs_of(answers(job.nodes), (), job.now)
    calls = separate_calls(seen)
    if incident.fault in ("hang", "stop"):
        assert {rank for call in calls if call.distance for rank in call.ranks} == set(seen.verdict.waiters)
    shown = {(call.call.op, call.call.group, call.call.seq) for call in calls}
    assert {(side.call.op, side.call.group, side.call.seq) for side in seen.verdict.sides} <= shown
