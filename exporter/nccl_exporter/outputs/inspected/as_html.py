"""A whole job as one HTML file that needs no network."""

import math
from collections import defaultdict
from heapq import nsmallest
from itertools import islice
from typing import NamedTuple

from nccl_exporter import __version__
from nccl_exporter.blame import RankEvidence
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.stack_tree import BREAKS, stack_tree
from nccl_exporter.inspection.wait_graph import Waiting, folded, separate_calls
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs import words
from nccl_exporter.outputs.html import render
from nccl_exporter.outputs.inspected import diagram, findings, pace_charts
from nccl_exporter.text import SPANS_SHOWN, name_ranks, printable, rank_ranges
from nccl_probe.probe_parts.frames import is_own

_REPORT, STYLE = "outputs/inspected/report.html", "outputs/inspected/report.css"
# Each state has a mark, so that colour is never all that tells two apart.
_MARKS = {
    RankState.STUCK: "S",
    RankState.BUSY: "B",
    RankState.UNRESPONSIVE: "U",
    RankState.EXITED: "X",
    RankState.WAITING: "w",
    RankState.RUNNING: "r",
    RankState.STARTING: "+",
    RankState.TERMINATING: "-",
    RankState.UNKNOWN: "?",
}
_MOST_BRANCHES, _MOST_ROWS = 2000, 200
_LINKS_PER_WAIT = 4


class _NodeBlock(NamedTuple):
    name: str
    ranks: list[RankEvidence]
    is_suspect: bool


class _Step(NamedTuple):
    """One call, with the awaited ranks through which the end of the chain is nearest."""

    waiting: Waiting
    links: list[int]


def one_job(job: WholeJob, template: str = _REPORT, styles: tuple[str, ...] = (), **more: object) -> str:
    """Another template may extend the report."""
    calls, branches = separate_calls(job), list(islice(stack_tree(job), _MOST_BRANCHES + 1))
    rows = folded(calls)
    return render(
        template,
        styles=(STYLE, *styles),
        script="outputs/inspected/report.js",
        job=job,
        findings=findings,
        words=words,
        version=__version__,
        marks=_MARKS,
        suspects=set(job.verdict.suspects),
        nodes=_nodes(job),
        details={number: _describe(job, rank) for number, rank in job.ranks.items()},
        waits=rows,
        steps=_steps(calls, job.verdict.suspects),
        calls_of=_calls_of(calls),
        most_rows=_MOST_ROWS,
        graph=diagram.lay_out(job, rows),
        diagram=diagram,
        charts=pace_charts.of(job),
        branches=branches[:_MOST_BRANCHES],
        stackless=_stackless(job),
        has_more_branches=len(branches) > _MOST_BRANCHES,
        name_ranks=name_ranks,
        rank_ranges=rank_ranges,
        spans_shown=SPANS_SHOWN,
        is_own=is_own,
        breaks=BREAKS,
        **more,
    )


def _nodes(job: WholeJob) -> list[_NodeBlock]:
    """Those under suspicion first, then those with a rank in a rare state, then by rank."""
    ranks_of, suspect_nodes = defaultdict(list), set(job.verdict.nodes)
    for rank in job.ranks.values():
        ranks_of[rank.node].append(rank)
    blocks = [_NodeBlock(name, ranks, name in suspect_nodes) for name, ranks in ranks_of.items()]
    return sorted(
        blocks,
        key=lambda node: (not node.is_suspect, min(job.states[r.state or RankState.UNKNOWN] for r in node.ranks)),
    )


def _steps(calls: list[Waiting], suspects: tuple[int, ...]) -> list[_Step]:
    distance: dict[int, float] = dict.fromkeys(suspects, -1)
    for call in calls:  # the nearest first
        for rank in call.ranks:
            distance.setdefault(rank, call.distance or math.inf)
    return [
        _Step(call, nsmallest(_LINKS_PER_WAIT, call.awaited, key=lambda rank: (distance.get(rank, 0), rank)))
        for call in calls
    ]


def _calls_of(calls: list[Waiting]) -> dict[int, list[int]]:
    """By rank, the places of its calls in the list."""
    places = defaultdict(list)
    for place, call in enumerate(calls):
        for rank in call.ranks:
            places[rank].append(place)
    return dict(places)


def _stackless(job: WholeJob) -> tuple[list[int], list[int]]:
    """The suspects, and the others. A job that runs has no stacks at all."""
    without = {number for number, rank in job.ranks.items() if not rank.frames}
    suspects = without.intersection(job.verdict.suspects)
    return sorted(suspects), sorted(without - suspects) if suspects or len(without) < len(job.ranks) else []


def _describe(job: WholeJob, rank: RankEvidence) -> str:
    text = f"Rank {rank.rank} on {words.place_of(rank)}: {rank.state}"
    if rank.line:
        text += f" at {rank.line}"
    if rank.last_progress is not None:
        text += f". Last progress {findings.duration(max(job.seen_at[rank.rank] - rank.last_progress, 0))} ago"
    return printable(text + ".", 800)
