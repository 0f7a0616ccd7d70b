"""Turns the bytes of one log into events.

One pass over a whole block finds the rare literals of the pattern tables, and only those places meet a
regular expression. Progress lines are common, so they are read backwards from the end of each run, and only the last
few are parsed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

from msgspec.structs import replace

from nccl_exporter.events.logs import LogEvent, NonFiniteLoss, Progress
from nccl_exporter.limits import KIB
from nccl_exporter.parsers.framing import CRI_HEADER, Framer
from nccl_exporter.parsers.literal_finder import Hit
from nccl_exporter.parsers.literals import finders, repeats_of_literal, rules_of_literal
from nccl_exporter.parsers.locator import Locator
from nccl_exporter.parsers.patterns.context import Context, Match
from nccl_exporter.parsers.patterns.rules import MESSAGE_BYTES, Repeats, Rule
from nccl_exporter.parsers.progress import has_non_finite_loss, parse_progress

_HEAD_BYTES = 512
_PROGRESS_LINE_BYTES = 2 * KIB
_STEPS_KEPT = 2  # enough to show that training went on
_PROGRESS_KEPT = 32  # however many ranks print each step
_FLOOD_HITS = 256
_LINE = re.compile(rb"[^\n]+")
_NEW_RECORD = re.compile(rb"\[(?:rank\d|[EWF][ \d])")
_NON_FINITE = re.compile(rb"(?i)nan|inf(?!o)")
_Step = tuple[int, int, Progress]  # with the start and end of its line


class LogScanner:
    """`now` supplies the year for stamps that lack one.

    With `exact`, every event is reported, whatever the chunks. Without, a run of progress lines shrinks to its last
    few, and in a flood of errors a line that one chunk repeats is read twice: first and last. Whatever is counted
    (timeouts, NaN losses, Inspector records) is always exact.
    """

    def __init__(
        self,
        *,
        now: Callable[[], float],
        step_patterns: Sequence[re.Pattern[bytes]] = (),
        count_lines: bool = False,
        exact: bool = False,
    ) -> None:
        self.exact = exact
        self._step_patterns = step_patterns
        self._patterns_read_loss = any("loss" in pattern.groupindex for pattern in step_patterns)
        self._framer = Framer()
        self._locator = Locator(now, count_lines=count_lines)
        self._context = Context(self._locator.text_before)
        self._is_for_a_report = count_lines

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
        lines = [line[-_PROGRESS_LINE_BYTES:].rstrip(b"0123456789,.") for line in self._framer.unfinished()]
        return [progress for line in lines if (progress := parse_progress(line, self._step_patterns))]

    def _scan(self, block: bytes) -> list[LogEvent]:
        if not block:
            return []
        # With one kind of line end, finding a line takes one search each way. Offsets are the same in both.
        text = block.replace(b"\r", b"\n")
        hits = finders().messages.find(text)
        if self._patterns_read_loss:
            hits += [(0, *found.span()) for found in _NON_FINITE.finditer(text)]
            hits.sort(key=itemgetter(1))
        is_dense = len(hits) > _FLOOD_HITS
        is_flood = is_dense and not self.exact
        self._locator.enter(block, in_records=self._framer.in_records, looks_back=not is_flood)
        self._context.keeps_details = self._is_for_a_report and not is_flood
        if is_flood:
            hits = _without_repeats(text, hits)
        # Searching the whole block pays where it is small, or would be searched between each two hits.
        is_worth_a_search = is_dense or len(text) < _PROGRESS_LINE_BYTES
        has_progress = not is_worth_a_search or bool(self._step_patterns or finders().progress.find(text))
        events = self._read(text, hits, has_progress) if hits or has_progress else []
        self._locator.leave()
        return events

    def _read(self, text: bytes, hits: list[Hit], has_progress: bool) -> list[LogEvent]:
        events: list[LogEvent] = []
        context, rules_of, locate = self._context, rules_of_literal(), self._locator.locate
        head_start = line_start = line_end = read_to = stepped_to = 0
        loss_checked = -1
        for index, (literal, start, end) in enumerate(hits):
            if start < read_to:
                continue
            if start >= line_end:
                head_start = line_start = text.rfind(b"\n", 0, start) + 1
                line_end = text.find(b"\n", start)
            elif read_to > head_start and _NEW_RECORD.search(text, read_to, start):
                head_start = read_to
            if rules := rules_of[literal]:
                rule, found = _match(rules, text, end, line_end)
                if not found or (rule.is_fallback and _is_explained(text, hits, index, line_end)):
                    continue
            else:
                is_first, loss_checked, found = loss_checked != line_start, line_start, None
                if not is_first or not has_non_finite_loss(text[line_start:line_end], self._step_patterns):
                    continue
            if has_progress and stepped_to < line_end:
                # A bar glued in front of a message came first, so the run includes this line.
                events += self._progress(text, stepped_to, start if found else line_end)
                stepped_to = line_end + 1
            context.head, context.where = locate(
                head_start if start - head_start < _HEAD_BYTES else start - _HEAD_BYTES, start
            )
            if found is None:
                events.append(NonFiniteLoss(**context.where))
            elif event := context.apply(rule.build, found):
                events.append(event)
                read_to = found.end()
        if has_progress:
            events += self._progress(text, stepped_to, len(text))
        return events

    def _progress(self, text: bytes, start: int, end: int) -> list[Progress]:
        kept: list[_Step] = []
        steps = set()
        for line_start, line_end in self._progress_lines(text, start, end):
            if step := self._step(text, line_start, line_end):
                kept.append(step)
                steps.add(step[2].step)
                if not self.exact and (len(steps - {None}) >= _STEPS_KEPT or len(kept) >= _PROGRESS_KEPT):
                    if all(progress.loss is None for _, _, progress in kept):
                        kept += self._last_loss(text, start, line_start)
                    break
        if kept:
            self._context.end_traceback()
            self._context.is_past_the_workers = False
        return [
            replace(progress, **self._locator.locate(line_start, min(line_end, line_start + _HEAD_BYTES // 4))[1])
            for line_start, line_end, progress in reversed(kept)
        ]

    def _step(self, text: bytes, start: int, end: int) -> _Step | None:
        if self._framer.in_records and (header := CRI_HEADER.match(text, start, end)):
            start = header.end()
        start = max(start, end - _PROGRESS_LINE_BYTES)
        progress = parse_progress(text[start:end], self._step_patterns)
        return (start, end, progress) if progress else None

    def _last_loss(self, text: bytes, start: int, end: int) -> list[_Step]:
        """A bar is drawn far more often than the loss is logged."""
        at = text.rfind(b"loss", start, end)
        step = self._step(text, text.rfind(b"\n", 0, at) + 1, text.find(b"\n", at)) if at >= 0 else None
        return [step] if step else []

    def _progress_lines(self, text: bytes, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The lines that may hold progress, last first. The window grows, so a near one is found cheaply."""
        size, end = 2 * KIB, stop
        while end > start:
            begin = max(start, text.rfind(b"\n", start, max(start, end - size)) + 1)
            if self._step_patterns:
                offsets = [found.start() - begin for found in _LINE.finditer(text, begin, end)]
            else:
                offsets = [hit[1] for hit in finders().progress.find(text[begin:end])]
            for offset in reversed(offsets):
                at = begin + offset
                if at < end:
                    end = text.rfind(b"\n", 0, at) + 1
                    yield end, min(stop, text.find(b"\n", at))
            end = begin
            size *= 4


def _match(rules: list[Rule], text: bytes, start: int, line_end: int) -> tuple[Rule, Match | None]:
    if line_end > start + MESSAGE_BYTES:
        line_end = start + MESSAGE_BYTES
    elif line_end < start:  # the literal ends with its line
        start = line_end
    for rule in rules:
        if found := rule.pattern.match(text, start, line_end):
            break
    return rule, found


def _is_explained(text: bytes, hits: list[Hit], index: int, line_end: int) -> bool:
    """Whether a rule that is no fallback matches soon after the hit at `index`, on the same line."""
    near = min(line_end, hits[index][2] + 300)
    for literal, start, end in hits[index + 1 : index + 6]:
        if start < near and (rules := rules_of_literal()[literal]):
            rule, found = _match(rules, text, end, line_end)
            if found and not rule.is_fallback:
                return True
    return False


def _without_repeats(text: bytes, hits: list[Hit]) -> list[Hit]:
    """Of hits that say the same, keep the first and the last."""
    repeats, count, replace_earlier = repeats_of_literal(), Repeats.COUNT, Repeats.REPLACE
    kept = []
    first_and_last: defaultdict[int, dict[bytes, list[Hit]]] = defaultdict(dict)  # by literal, and by what is said
    line_start = line_end = 0
    for hit in hits:
        literal, start, end = hit
        kind = repeats[literal]
        if kind is count:
            kept.append(hit)
            continue
        if start >= line_end:
            line_start, line_end = text.rfind(b"\n", 0, start) + 1, text.find(b"\n", start)
        if line_end - line_start > MESSAGE_BYTES:
            kept.append(hit)
            continue
        said = text[line_start : end if kind is replace_earlier else line_end]
        if pair := first_and_last[literal].get(said):
            pair[1] = hit
        else:
            first_and_last[literal][said] = [hit, hit]
    kept += {hit for pairs in first_and_last.values() for pair in pairs.values() for hit in pair}
    return sorted(kept, key=itemgetter(1))
