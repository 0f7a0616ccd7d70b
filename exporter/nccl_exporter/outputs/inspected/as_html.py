"""A whole job as one HTML file that needs no network."""

from collections import defaultdict
from itertools import islice
from typing import NamedTuple

from nccl_exporter import __version__
from nccl_exporter.blame import RankEvidence
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.stack_tree import BREAKS, stack_tree
from nccl_exporter.inspection.wait_graph import wait_graph
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs import words
from nccl_exporter.outputs.html import render
from nccl_exporter.outputs.inspected import diagram, findings
from nccl_exporter.text import name_ranks, printable, rank_ranges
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


class _NodeBlock(NamedTuple):
    name: str
    ranks: list[RankEvidence]
    is_suspect: bool


def one_job(job: WholeJob, template: str = _REPORT, styles: tuple[str, ...] = (), **more: object) -> str:
    """Another template may extend the report."""
    rows, branches = wait_graph(job), list(islice(stack_tree(job), _MOST_BRANCHES + 1))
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
        most_rows=_MOST_ROWS,
        graph=diagram.lay_out(job, rows),
        box_size=(diagram.BOX_WIDTH, diagram.BOX_HEIGHT),
        branches=branches[:_MOST_BRANCHES],
        has_more_branches=len(branches) > _MOST_BRANCHES,
        name_ranks=name_ranks,
        rank_ranges=rank_ranges,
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


def _describe(job: WholeJob, rank: RankEvidence) -> str:
    text = f"Rank {rank.rank} on {words.place_of(rank)}: {rank.state}"
    if rank.line:
        text += f" at {rank.line}"
    if rank.last_progress is not None:
        text += f". Last progress {findings.duration(max(job.seen_at[rank.rank] - rank.last_progress, 0))} ago"
    return printable(text + ".", 800)
