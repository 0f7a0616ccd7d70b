"""`nccl-exporter analyze`: the post-mortem of one job's logs and Flight Recorder dumps."""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from msgspec.structs import replace

from nccl_exporter.events.logs import LogEvent
from nccl_exporter.events.recorder import RecorderDump
from nccl_exporter.limits import DUMP_BYTES, KIB, LINE_BYTES, MIB
from nccl_exporter.outputs import report
from nccl_exporter.parsers.error_file import traceback_in
from nccl_exporter.parsers.log_paths import worker_of
from nccl_exporter.parsers.pastes import mend_paste
from nccl_exporter.parsers.recorder import looks_like_dump, parse_dump
from nccl_exporter.parsers.scanner import LogScanner
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.sources.inputs import Input, InputError, find_inputs, read_chunks, why_not_text
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.text import printable

_HEALTHY, _FAILED, _COULD_NOT_RUN = 0, 1, 2
_PASTE_BYTES = 2 * MIB
_EXACT_BYTES = 4 * MIB
_QUIET_BYTES = 32 * MIB
_NOTES_KEPT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="one job's logs, dumps or folders of them; - is standard input"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text", help="of the report (default: text)")


def run(args: argparse.Namespace) -> int:
    try:
        reader = _Reader(args.step_patterns)
        reader.read_all(find_inputs(args.paths))
        analysis = analyse(reader.log, reader.dumps)
        write = report.as_json if args.format == "json" else report.as_text
        _print(write(analysis, [*analysis.notes, *reader.notes()]))
    except Exception as error:  # Python would exit with 1, which here means that the job failed.
        reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        print(f"nccl-exporter analyze: {printable(reason, 1000)}", file=sys.stderr)
        return _COULD_NOT_RUN
    return _FAILED if analysis.account.failed else _HEALTHY


class _Reader:
    def __init__(self, step_patterns: Sequence[re.Pattern[bytes]]) -> None:
        self.log = JobLog()
        self.dumps: list[RecorderDump] = []
        self._step_patterns = step_patterns
        self._problems: list[str] = []
        self._has_text = False
        self._events = 0
        self._overlong_lines = 0

    def read_all(self, inputs: list[Input]) -> None:
        with _progress_bar(inputs) as advance:
            for source in inputs:
                try:
                    self._read(source, read_chunks(source, advance))
                except InputError as error:
                    self._problems.append(f"{source.name}: {error}")
        if not self._has_text and not self.dumps:
            raise InputError(self._problems[0] if self._problems else "the input is empty")

    def notes(self) -> list[str]:
        notes = self._problems[:_NOTES_KEPT]
        if len(self._problems) > _NOTES_KEPT:
            notes.append(f"{len(self._problems) - _NOTES_KEPT} more files could not be read")
        if self._overlong_lines:
            notes.append(f"lines over {LINE_BYTES // KIB} KiB, read in pieces: {self._overlong_lines}")
        if self.log.dropped:
            notes.append(f"events left out, being past a limit on ranks, groups or errors: {self.log.dropped}")
        if not self._events and not self.dumps:
            notes.append("no training step or known message was found; is this the job's whole output?")
        return notes

    def _read(self, source: Input, chunks: Iterator[bytes]) -> None:
        head, is_whole = self._take(source, chunks, _PASTE_BYTES)
        if looks_like_dump(head[: 4 * KIB]):
            rest, _ = self._take(source, chunks, DUMP_BYTES)
            try:
                self.dumps.append(parse_dump(head + rest, source.name))
            except ValueError as error:
                raise InputError(str(error)) from None
        elif reason := why_not_text(head):
            if source.named or "archive" in reason:
                raise InputError(reason)
        elif not is_whole:
            self._scan(source, chain([head], chunks))
        elif head.strip(b"\0 \t\r\n"):
            self._scan(source, [traceback_in(head) or mend_paste(head)])

    def _take(self, source: Input, chunks: Iterator[bytes], size: int) -> tuple[bytes, bool]:
        """A little more than `size` bytes, and whether that was all that can be read."""
        taken = bytearray()
        try:
            for chunk in chunks:
                taken += chunk
                if len(taken) > size:
                    return bytes(taken), False
        except InputError as error:
            self._problems.append(f"{source.name}: {error}")
        return bytes(taken), True

    def _scan(self, source: Input, chunks: Iterable[bytes]) -> None:
        self._has_text = True
        scanner = LogScanner(now=time.time, step_patterns=self._step_patterns, count_lines=True, exact=True)
        worker = worker_of(os.path.abspath(source.name))
        local_rank = worker.local_rank if worker else None
        scanned = 0
        try:
            for chunk in chunks:
                self._add(scanner.feed(chunk), source, local_rank)
                scanned += len(chunk)
                scanner.exact = scanned < _EXACT_BYTES
        finally:
            self._add(scanner.finish(), source, local_rank)
            self._overlong_lines += scanner.overlong_lines

    def _add(self, events: list[LogEvent], source: Input, local_rank: int | None) -> None:
        self._events += len(events)
        for event in events:
            self.log.add(event if local_rank is None else replace(event, local_rank=local_rank), source.name)


@contextmanager
def _progress_bar(inputs: list[Input]) -> Iterator[Callable[[int], None]]:
    sizes = [source.size for source in inputs if source.size is not None]
    total = sum(sizes) if len(sizes) == len(inputs) else None
    is_typed = any(source.name == "-" for source in inputs) and sys.stdin.isatty()
    if not sys.stderr.isatty() or is_typed or (total is not None and total < _QUIET_BYTES):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = "Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda size: progress.advance(task, size)


def _print(text: str) -> None:
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has what it wanted; this keeps the exit from trying again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
