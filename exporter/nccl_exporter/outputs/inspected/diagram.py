"""Lays the wait graph out as boxes and arrows, with the end of the chain on the left."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nccl_exporter.inspection.wait_graph import Waiting
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.words import call_parts
from nccl_exporter.text import name_ranks, printable

BOX_WIDTH, BOX_HEIGHT = 270, 84
_COLUMN, _ROW, _MARGIN = 330, 100, 8
_MOST_BOXES, _CHARS, _TITLE_CHARS = 24, 38, 24


class Box(NamedTuple):
    x: int
    y: int
    lines: tuple[str, ...]
    style: str


class Diagram(NamedTuple):
    boxes: list[Box]
    arrows: list[str]  # SVG paths, from those who wait to those they wait for
    width: int
    height: int


def lay_out(job: WholeJob, rows: Sequence[Waiting]) -> Diagram:
    rows, suspects, filled = rows[:_MOST_BOXES], set(job.verdict.suspects), Counter[int]()

    def place(column: int, style: str, *lines: str) -> Box:
        filled[column] += 1
        x, y = _MARGIN + column * _COLUMN, _MARGIN + (filled[column] - 1) * _ROW
        return Box(x, y, tuple(printable(line, _CHARS) for line in lines), style)

    awaited = set[int]().union(*(row.awaited for row in rows))
    at_the_end = defaultdict(set)
    for rank in sorted((awaited | suspects.intersection(job.ranks)) - set(job.verdict.waiters)):
        at_the_end[rank not in suspects, str(job.ranks[rank].state)].add(rank)
    holders = {}
    for (is_clear, state), ranks in sorted(at_the_end.items()):
        line = job.ranks[min(ranks)].line if len(ranks) == 1 else ""
        holders[place(0, "plain" if is_clear else "suspect", _title(ranks, not is_clear), state, line)] = ranks
    unseen = place(0, "unseen", "ranks out of sight") if any(row.awaits_unseen for row in rows) else None
    first, last = int(bool(filled)), max((row.distance for row in rows), default=0)
    waiters = []
    for row in rows:
        is_suspect = suspects.issuperset(row.ranks)
        column = 0 if is_suspect else max(row.distance or last + 1, first)
        lines = _title(row.ranks, is_suspect), *call_parts(row.call, row.folded)
        box = place(column, "suspect" if is_suspect else "plain", *lines)
        waiters.append((box, row))
    holders |= {box: row.ranks for box, row in waiters}
    arrows = []
    for box, row in waiters:
        ends = [other for other, ranks in holders.items() if other is not box and not ranks.isdisjoint(row.awaited)]
        if unseen and row.awaits_unseen:
            ends.append(unseen)
        # Arrows that lead away from the end of the chain would only hide it. A cycle has no others.
        arrows += [_arrow(box, end) for end in [end for end in ends if end.x < box.x] or ends]
    boxes = [*holders, *filter(None, [unseen])]
    width = max((box.x for box in boxes), default=0) + _COLUMN
    return Diagram(boxes, arrows, width, max((box.y for box in boxes), default=0) + _ROW)


def _title(ranks: set[int], is_suspect: bool) -> str:
    title = name_ranks(ranks)
    return (title if len(title) <= _TITLE_CHARS else f"{len(ranks):,} ranks") + (", suspect" if is_suspect else "")


def _arrow(start: Box, end: Box) -> str:
    y1, x2, y2 = start.y + BOX_HEIGHT // 2, end.x + BOX_WIDTH + 2, end.y + BOX_HEIGHT // 2
    if start.x > end.x:
        return f"M{start.x},{y1} C{start.x - 30},{y1} {x2 + 30},{y2} {x2},{y2}"
    x1 = start.x + BOX_WIDTH
    return f"M{x1},{y1 + 12} C{x1 + 40},{y1 + 12} {x2 + 40},{y2 - 12} {x2},{y2 - 12}"
