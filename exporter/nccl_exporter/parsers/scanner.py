"""Turns the bytes of one log into events.

One Aho-Corasick pass over a whole block finds the rare literals of the pattern tables, and only those places meet a
regular expression. Progress lines are common, so they are read backwards from the end of each run, and only the last
few are parsed.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind
from msgspec.structs import replace

from nccl_exporter.events.logs import (
    Cause,
    Clock,
    CollectiveTimed,
    Fault,
    LogEvent,
    NonFiniteLoss,
    Progress,
    Timeout,
)
from nccl_exporter.limits import KIB
from nccl_exporter.parsers import prefixes
from nccl_exporter.parsers.framing import CRI_HEADER, Framer
from nccl_exporter.parsers.patterns import RULES
from nccl_exporter.parsers.patterns.rules import MESSAGE_BYTES, Context, Rule, Where
from nccl_exporter.parsers.progress import (
    NON_FINITE_LITERALS,
    PROGRESS_LINE_BYTES,
    PROGRESS_LITERALS,
    has_non_finite_loss,
    parse_progress,
)
from nccl_exporter.parsers.stamps import first_stamp, last_stamp

_HEAD_BYTES = 512
_LOOK_BACK_BYTES = 2 * KIB
_STEPS_KEPT = 3  # enough to show that training went on
_PROGRESS_KEPT = 32  # however many ranks print each step


def _automaton(literals: Sequence[bytes]) -> BytesAhoCorasick:
    return BytesAhoCorasick(literals, matchkind=MatchKind.LeftmostLongest, implementation=Implementation.DFA)


@cache
def message_finder() -> tuple[BytesAhoCorasick, list[list[Rule]]]:
    """The prefilter, and the rules of each of its literals. A literal with none marks a NaN or an infinity."""
    rules: dict[bytes, list[Rule]] = {literal: [] for literal in NON_FINITE_LITERALS}
    for rule in RULES:
        rules.setdefault(rule.literal, []).append(rule)
    return _automaton(list(rules)), list(rules.values())


@cache
def _progress_finder() -> BytesAhoCorasick:
    return _automaton(PROGRESS_LITERALS)


class LogScanner:
    """`now` supplies the year for stamps that lack one. With `every_step`, no run of progress lines is collapsed."""

    def __init__(
        self,
        *,
        now: Callable[[], float],
        step_patterns: Sequence[re.Pattern[bytes]] = (),
        count_lines: bool = False,
        every_step: bool = False,
    ) -> None:
        self.every_step = every_step
        self._now = now
        self._step_patterns = step_patterns
        self._framer = Framer()
        self._context = Context()
        self._tasks_are_ranks: bool | None = None
        self._line = int(count_lines)  # the number of the line at `_counted_to`
        self._counted_to = 0
        self._time: float | None = None  # the latest stamp before `_dated_to`
        self._dated_to = 0
        self._before = b""  # the end of the previous block

    @property
    def overlong_lines(self) -> int:
        return self._framer.overlong_lines

    def feed(self, chunk: bytes) -> list[LogEvent]:
        return self._scan(self._framer.feed(chunk))

    def finish(self) -> list[LogEvent]:
        return self._scan(self._framer.finish())

    def peek(self) -> list[LogEvent]:
        """The progress in lines that have not ended yet: tqdm ends a bar only when it draws the next."""
        # A number at the very end may still lack digits.
        lines = (line[-PROGRESS_LINE_BYTES:].rstrip(b"0123456789,.") for line in self._framer.unfinished())
        return [progress for line in lines if (progress := parse_progress(line, self._step_patterns))]

    def _scan(self, block: bytes) -> list[LogEvent]:
        if not block:
            return []
        # With one kind of line end, finding a line takes one search each way. Offsets are the same in both.
        text = block.replace(b"\r", b"\n")
        finder, rules_of = message_finder()
        hits = finder.find_matches_as_indexes(text)
        events: list[LogEvent] = []
        line_start = line_end = read_to = stepped_to = 0
        nan_checked = -1
        for index, (literal, start, end) in enumerate(hits):
            if start < read_to:
                continue
            if start >= line_end:
                line_start = text.rfind(b"\n", 0, start) + 1
                line_end = text.find(b"\n", start)
            rules = rules_of[literal]
            is_nan = False
            found = None
            if rules:
                limit = min(line_end, end + MESSAGE_BYTES)
                for rule in rules:
                    if found := rule.pattern.match(text, end, limit):
                        break
                if not found or (rule.is_fallback and _is_explained(text, hits, index, limit)):
                    continue
            elif nan_checked != line_start:
                nan_checked = line_start
                is_nan = has_non_finite_loss(text[line_start:line_end], self._step_patterns)
            if not (found or is_nan):
                continue
            if stepped_to < line_end:
                # A bar glued in front of a message came first, so the run includes this line.
                self._add_progress(events, block, text, stepped_to, line_end + 1, start)
                stepped_to = line_end + 1
            head_start = max(line_start, read_to, start - _HEAD_BYTES)
            head = self._locate(block, text, head_start, start)
            if found:
                self._context.head = head
                if event := self._build(rule, found):
                    events.append(event)
                    read_to = line_end if isinstance(event, CollectiveTimed) else found.end()
            else:
                events.append(NonFiniteLoss(**self._context.where))
        self._add_progress(events, block, text, stepped_to, len(text), len(text))
        self._leave(block)
        return events

    def _build(self, rule: Rule, found: re.Match[bytes]) -> LogEvent | None:
        context = self._context
        where = context.where
        if context.quoted and where["rank"] is None:
            where["rank"], where["local_rank"], where["reprint"] = context.quoted
        event = rule.build(found, context)
        if isinstance(event, Timeout) or (isinstance(event, Fault) and event.cause is not Cause.UNKNOWN):
            context.in_traceback = context.excused = False
            context.quoted = None
        return event

    def _add_progress(self, events: list[LogEvent], block: bytes, text: bytes, start: int, end: int, stop: int) -> None:
        """Add the progress in the lines from `start` to `end`. What follows `stop` is a message and no progress."""
        kept: list[tuple[int, int, Progress]] = []
        steps = set()
        for line_start, line_end in self._candidates(text, start, end):
            line_end = min(line_end, stop) if line_start < stop else line_start
            if self._framer.in_records and (header := CRI_HEADER.match(text, line_start, line_end)):
                line_start = header.end()
            line_start = max(line_start, line_end - PROGRESS_LINE_BYTES)
            if progress := parse_progress(text[line_start:line_end], self._step_patterns):
                kept.append((line_start, line_end, progress))
                steps.add(progress.step)
                if not self.every_step and (len(steps - {None}) >= _STEPS_KEPT or len(kept) >= _PROGRESS_KEPT):
                    break
        for line_start, line_end, progress in reversed(kept):
            self._locate(block, text, line_start, min(line_end, line_start + 120))
            events.append(replace(progress, **self._context.where))
            self._context.excused = False

    def _candidates(self, text: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The lines that may hold progress, last first. The window grows, so a near one is found cheaply."""
        size = 2 * KIB
        while end > start:
            begin = max(start, text.rfind(b"\n", start, max(start, end - size)) + 1)
            if self._step_patterns:
                offsets = [found.start() - begin for found in _LINE.finditer(text, begin, end)]
            else:
                offsets = [hit[1] for hit in _progress_finder().find_matches_as_indexes(text[begin:end])]
            for offset in reversed(offsets):
                at = begin + offset
                if at < end:
                    end = text.rfind(b"\n", 0, at) + 1
                    yield end, text.find(b"\n", at)
            end = begin
            size *= 4

    def _locate(self, block: bytes, text: bytes, start: int, end: int) -> bytes:
        """Work out who printed what follows `text[start:end]`, and when. Returns that head less any CRI header."""
        if self._line and start > self._counted_to:
            self._line += block.count(b"\n", self._counted_to, start)
            self._counted_to = start
        stamp = None
        if self._framer.in_records:
            record = block.rfind(b"\n", 0, start) + 1
            if header := CRI_HEADER.match(text, record, record + 64):
                stamp = first_stamp(text, record, header.end(), self._now)
                start = max(start, header.end())
        stamp = stamp or first_stamp(text, start, end, self._now)
        if stamp:
            self._time, clock = stamp
        else:
            self._look_back(text, start)
            clock = Clock.NONE
        self._dated_to = end
        head = text[start:end]
        rank, local_rank, task, by_torch = prefixes.speaker(head)
        if task is not None:
            if by_torch and self._tasks_are_ranks is not False and (task or rank):
                self._tasks_are_ranks = task == rank
            if rank is None and self._tasks_are_ranks:
                rank = task
        where: Where = {
            "line": self._line,
            "time": self._time,
            "clock": clock,
            "rank": rank,
            "local_rank": local_rank,
            "reprint": False,
        }
        self._context.where = where
        return head

    def _look_back(self, text: bytes, end: int) -> None:
        start = max(self._dated_to, end - _LOOK_BACK_BYTES)
        if start < 0:
            text = self._before + text[:end]
            start, end = max(0, start + len(self._before)), len(text)
        if stamp := last_stamp(text, start, end, self._now):
            self._time = stamp[0]

    def _leave(self, block: bytes) -> None:
        if self._line:
            self._line += block.count(b"\n", self._counted_to)
        self._counted_to = 0
        self._dated_to -= len(block)
        keep = _LOOK_BACK_BYTES + 16
        self._before = (self._before + block[-keep:])[-keep:]


_LINE = re.compile(rb"[^\n]+")


def _is_explained(text: bytes, hits: list[tuple[int, int, int]], index: int, limit: int) -> bool:
    """Whether a rule of another table matches soon after the hit at `index`, on the same line."""
    rules_of = message_finder()[1]
    near = hits[index][2] + 300
    for literal, start, end in hits[index + 1 : index + 6]:
        if start >= min(limit, near):
            break
        if any(not rule.is_fallback and rule.pattern.match(text, end, limit) for rule in rules_of[literal]):
            return True
    return False
