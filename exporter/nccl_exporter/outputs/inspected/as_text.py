"""A whole job on one screen, and the list of jobs. Every line is made printable, whatever a node sent."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from nccl_exporter.events.probe import Frame
from nccl_exporter.inspection.formats import UnseenNode
from nccl_exporter.inspection.stack_tree import BREAKS, Branch, stack_tree
from nccl_exporter.inspection.wait_graph import wait_graph
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.inspected import findings
from nccl_exporter.text import name_ranks, printable
from nccl_probe.probe_parts.frames import is_own

_ROWS, _BRANCHES, _FRAMES = 6, 8, 6
_MORE = "--format html shows them"


def one_job(job: WholeJob) -> str:
    sections = {
        "Who waits for whom": _first([findings.describe_waiting(row) for row in wait_graph(job)]),
        "Stacks, the rarest first": list(_tree(job)),
        "Hardware": _first(findings.hardware_events(job)),
        "Out of sight": _first(findings.out_of_sight(job)),
    }
    lines = [f"{job.status.upper()} {job.title}: {findings.headline(job)}"]
    lines += [*findings.reasons(job), *findings.situation(job)]
    for title, rows in sections.items():
        if rows:
            lines += ["", title, *(f"  {row}" for row in rows)]
    return _page(lines)


def job_list(jobs: Sequence[WholeJob], unseen: Sequence[UnseenNode]) -> str:
    rows = [("JOB", "STATUS", "RANKS SEEN", "NODES", "STEP", "")]
    rows += [
        (
            printable(job.title, 300),
            job.status.value,
            f"{len(job.ranks)}/{job.evidence.world_size or '?'}",
            str(len(job.parts)),
            "-" if job.step is None else str(job.step),
            "" if job.pace and not job.pace.is_slow else findings.headline(job),
        )
        for job in jobs
    ]
    widths = [min(max(map(len, column)), 48) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)) for row in rows] if jobs else ["No training job is in sight."]
    if problems := findings.by_reason((each.node, each.reason) for each in unseen):
        lines += ["", "Out of sight", *(f"  {line}" for line in problems)]
    return _page(lines)


def _page(lines: Iterable[str]) -> str:
    return "".join(printable(line, 600).rstrip() + "\n" for line in lines)


def _first(rows: list[str]) -> list[str]:
    return [*rows[:_ROWS], f"... and {len(rows) - _ROWS:,} more; {_MORE}"] if len(rows) > _ROWS else rows


def _tree(job: WholeJob) -> Iterator[str]:
    branches, suspects = list(stack_tree(job)), set(job.verdict.suspects)
    for branch in branches[:_BRANCHES]:
        indent = "| " * branch.depth
        yield indent + name_ranks(branch.ranks) + ("  <- suspect" if suspects.issuperset(branch.ranks) else "")
        yield from (f"{indent}|   {line}" for line in _frames(branch))
    if len(branches) > _BRANCHES:
        yield f"... and {len(branches) - _BRANCHES:,} more branches; {_MORE}"
    with_stacks = {rank for branch in branches if not branch.depth for rank in branch.ranks}
    if branches and (without := job.ranks.keys() - with_stacks):
        yield f"no stack from {name_ranks(without)}"


def _frames(branch: Branch) -> Iterator[str]:
    """The job's own last frames, the one at which the branch parts from the others, and its end."""
    frames = branch.frames
    own = [at for at, frame in enumerate(frames) if frame in BREAKS or is_own(frame.file)]
    kept = {*own[2 - _FRAMES :], *(at for at, frame in enumerate(frames) if frame in BREAKS), 0, len(frames) - 1}
    for is_kept, run in groupby(range(len(frames)), lambda at: at in kept):
        left_out = [frames[at] for at in run]
        yield from map(_short, left_out) if is_kept or len(left_out) == 1 else [f"... {len(left_out)} frames"]


def _short(frame: Frame) -> str:
    return str(Frame(frame.file.rpartition("-packages/")[2], frame.function, frame.line))
