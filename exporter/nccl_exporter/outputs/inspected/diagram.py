"""Lays the wait graph out as boxes and arrows, with the end of the chain on the left."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nccl_exporter.inspection.wait_graph import Waiting
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.outputs.words import call_parts
from nccl_exporter.text import name_ranks, printable

MOST_BOXES, BOX_WIDTH, LINE_HEIGHT = 24, 270, 18
_COLUMN, _GAP, _MARGIN, _PADDING = 330, 16, 8, 12
_CHARS, _TITLE_CHARS, _LINES_PER_PART = 36, 24, 3


class Box(NamedTuple):
    x: int
    y: int
    lines: tuple[str, ...]
    style: str
    first_rank: int | None

    @property
    def height(self) -> int:
        return len(self.lines) * LINE_HEIGHT + _PADDING

    @property
    def middle(self) -> int:
        return self.y + self.height // 2


class Diagram(NamedTuple):
    boxes: list[Box]
    arrows: list[str]  # SVG paths, from those who wait to those they wait for
    width: int
    height: int


def lay_out(job: WholeJob, rows: Sequence[Waiting]) -> Diagram:
    rows, suspects, filled = rows[:MOST_BOXES], set(job.verdict.suspects), Counter[int]()

    def place(column: int, style: str, ranks: set[int], *parts: str) -> Box:
        wrapped = (
            textwrap.wrap(printable(part), _CHARS, max_lines=_LINES_PER_PART, placeholder="...") for part in parts
        )
        lines = tuple(line for part in wrapped for line in part)
        box = Box(_MARGIN + column * _COLUMN, _MARGIN + filled[column], lines, style, min(ranks, default=None))
        filled[column] += box.height + _GAP
        return box

    holders = {}
    for (is_clear, state), ranks in sorted(_at_the_end(job, rows).items()):
        line = job.ranks[min(ranks)].line if len(ranks) == 1 else ""
        holders[place(0, "plain" if is_clear else "suspect", ranks, _title(ranks, not is_clear), state, line)] = ranks
    unseen = place(0, "unseen", set(), "ranks out of sight") if any(row.awaits_unseen for row in rows) else None
    has_end = bool(filled) or any(suspects.issuperset(row.ranks) for row in rows)
    last = max((row.distance for row in rows), default=0)
    waiters = []
    for row in rows:
        is_suspect = suspects.issuperset(row.ranks)
        column = 0 if is_suspect else (row.distance or last + 1) - (not has_end)
        parts = _title(row.ranks, is_suspect), *call_parts(row.call, row.folded)
        waiters.append((place(column, "suspect" if is_suspect else "plain", row.ranks, *parts), row))
    holders |= {box: row.ranks for box, row in waiters}
    arrows = []
    for box, row in waiters:
        ends = [other for other, ranks in holders.items() if other is not box and not ranks.isdisjoint(row.awaited)]
        if unseen and row.awaits_unseen:
            ends.append(unseen)
        # A longer arrow would pass behind other boxes, and look like theirs.
        near = [end for end in ends if abs(end.x - box.x) <= _COLUMN]
        # Arrows that lead away from the end of the chain would only hide it. A cycle has no others.
        arrows += [_arrow(box, end) for end in [end for end in near if end.x < box.x] or near]
    boxes = [*holders, *filter(None, [unseen])]
    width = max((box.x for box in boxes), default=0) + _COLUMN
    return Diagram(boxes, arrows, width, max(filled.values(), default=0))


def _at_the_end(job: WholeJob, rows: Sequence[Waiting]) -> dict[tuple[bool, str], set[int]]:
    """The ranks that wait for nobody, by whether they are clear of suspicion and by their state."""
    suspects, found = set(job.verdict.suspects), defaultdict(set)
    awaited = set[int]().union(*(row.awaited for row in rows))
    for rank in (awaited | suspects.intersection(job.ranks)) - set(job.verdict.waiters):
        found[rank not in suspects, str(job.ranks[rank].state)].add(rank)
    return found


def _title(ranks: set[int], is_suspect: bool) -> str:
    title = name_ranks(ranks)
    return (title if len(title) <= _TITLE_CHARS else f"{len(ranks):,} ranks") + (", suspect" if is_suspect else "")


def _arrow(start: Box, end: Box) -> str:
    """It stays between two columns."""
    y1, y2 = start.middle, end.middle
    if start.x == end.x:
        x = start.x + BOX_WIDTH
        return f"M{x},{y1 + 8} C{x + 40},{y1 + 8} {x + 40},{y2 - 8} {x + 2},{y2 - 8}"
    if start.x > end.x:
        x1, x2 = start.x, end.x + BOX_WIDTH + 2
    else:
        x1, x2, y1, y2 = start.x + BOX_WIDTH, end.x - 2, y1 + 10, y2 + 10
    bend = (x1 + x2) // 2
    return f"M{x1},{y1} C{bend},{y1} {bend},{y2} {x2},{y2}"
