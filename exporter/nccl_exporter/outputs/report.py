"""Writes the result of `analyze`, for a person or as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from nccl_exporter.blame import Status
from nccl_exporter.events.logs import Cause
from nccl_exporter.inspection.wire import picked
from nccl_exporter.outputs import pace_words, words
from nccl_exporter.outputs.advice import next_steps
from nccl_exporter.outputs.citations import Citation, cite, cite_account
from nccl_exporter.outputs.inspected.findings import out_of_sight
from nccl_exporter.postmortem.analysis import Analysis
from nccl_exporter.postmortem.failure import describe_exit
from nccl_exporter.text import name_ranks, printable, rank_ranges

SCHEMA_VERSION = 1
_TABLE_ROWS, _UNSEEN_SHOWN = 20, 6
_PATH_CHARS = 4096
_OF_SEQNUMS = ("rank", "group", "group_rank", "last_enqueued", "last_completed")


def as_json(analysis: Analysis, notes: Sequence[str]) -> str:
    """`notes` are those about the reading of the files."""
    return msgspec.json.encode(as_fields(analysis, notes)).decode() + "\n"


def as_fields(analysis: Analysis, notes: Sequence[str]) -> dict[str, object]:
    verdict = analysis.verdict
    return {
        "schema_version": SCHEMA_VERSION,
        "failed": verdict.failed,
        "stalled": analysis.is_still_stalled,
        "cause": verdict.cause,
        "fault": verdict.fault if verdict.failed else None,
        "suspect_ranks": verdict.suspects,
        "suspect_nodes": [printable(node) for node in verdict.nodes],
        "assumption": verdict.assumption,
        "resumed": analysis.resumed,
        "last_step": analysis.last_step,
        "non_finite_losses": analysis.log.non_finite_losses,
        "timeouts": [
            {"rank": known.rank, "group": known.group} | picked(known.event, ("group_rank", "seq", "op", "timeout_ms"))
            for known in analysis.timeouts
        ],
        "seqnums": [picked(row, _OF_SEQNUMS) for row in analysis.seqnums],
        "exits": [{"rank": rank, "code": code} for rank, code in analysis.exit_codes.items()],
        "evidence": [_printable(evidence) for evidence in cite(analysis)[1]],
        "next_steps": next_steps(analysis),
        "notes": [printable(note, _PATH_CHARS) for note in (*_notes(analysis), *notes)],
    }


def as_text(analysis: Analysis, notes: Sequence[str]) -> str:
    reason, citations = cite(analysis)
    sections = {
        "Ranks": list(_table(analysis)),
        "Evidence": [_cite(_printable(evidence)) for evidence in citations],
        "Next steps": [f"{number}. {step}" for number, step in enumerate(next_steps(analysis), 1)],
        "Notes": [printable(note, _PATH_CHARS) for note in (*_notes(analysis), *notes)],
    }
    lines = list(_summary(analysis, reason))
    for title, rows in sections.items():
        if rows:
            lines += ["", title, *(f"  {row}" for row in rows)]
    return "\n".join(lines) + "\n"


def _notes(analysis: Analysis) -> Iterator[str]:
    yield from analysis.notes
    if earlier := analysis.earlier:
        first = cite_account(earlier)[1][0]
        yield f"{first.file}:{first.line}: an earlier run failed with {earlier.verdict.cause}: {first.text}"
    if analysis.saved:
        job, file = analysis.saved
        if job.status not in (Status.STALLED, Status.FAILED):
            yield f"{file}: when it was saved, the job was {job.status}"
        if job.pace and job.pace.is_slow:
            said = pace_words.headline(job.pace), *pace_words.sentences(job.pace, job.evidence)
            yield from (f"{file}: {line}" for line in said)
        yield from (f"{file}: {line}" for line in out_of_sight(job)[:_UNSEEN_SHOWN])


def _summary(analysis: Analysis, reason: list[Citation]) -> Iterator[str]:
    verdict = analysis.verdict
    if verdict.failed:
        if analysis.is_still_stalled:
            known_cause = "" if verdict.cause is Cause.COLLECTIVE_TIMEOUT else f" ({verdict.cause})"
            yield f"STALLED: the job stalled, and nothing here shows how that ended{known_cause}"
        else:
            yield f"FAILED: {words.what_failed(verdict)} ({verdict.cause})"
        suspects = printable(name_ranks(verdict.suspects)) if verdict.suspects else "none can be named"
        if nodes := printable(", ".join(verdict.nodes)):
            suspects = f"{suspects} on {nodes}" if verdict.suspects else f"node {nodes}"
        yield f"Suspect: {suspects}" + (f", assuming that {verdict.assumption}" if verdict.assumption else "")
        if reason:
            yield "Why: " + "; ".join(_printable(item).text for item in reason)
    else:
        yield f"OK: {words.what_failed(verdict)}"
        if analysis.last_step is not None and not analysis.log.finished:
            yield "This does not rule out a hang, which logs nothing until its timeout."
    if analysis.resumed:
        yield f"The job was started again after {'this' if verdict.failed else 'a'} failure, and has not failed since."
    if analysis.last_step is not None:
        yield f"Last step: {analysis.last_step}"
    if analysis.log.non_finite_losses:
        yield f"Losses that were NaN or infinite: {analysis.log.non_finite_losses}"


def _table(analysis: Analysis) -> Iterator[str]:
    """One row for all ranks that have the same to show."""
    suspects = set(analysis.verdict.suspects)
    counters = defaultdict(list)
    has_groups = len({row.group for row in analysis.seqnums}) > 1
    for row in analysis.seqnums:
        if row.rank is not None:
            group = f"group {row.group}: " if has_groups else ""
            counters[row.rank].append(f"{group}{_or_dash(row.last_completed)}/{_or_dash(row.last_enqueued)}")
    alike = defaultdict(list)
    for rank in sorted({*suspects, *analysis.seen_of_rank, *counters, *analysis.exit_codes}):
        code = analysis.exit_codes.get(rank)
        cells = (
            "suspect" if rank in suspects else "",
            analysis.seen_of_rank.get(rank, "-"),
            ", ".join(counters.get(rank, "-")),
            "-" if code is None else describe_exit(code),
        )
        alike[cells].append(rank)
    if not alike:
        return
    # Suspects and small groups are what the reader is looking for, so they are the last to be left out.
    shown = sorted(alike.items(), key=lambda item: (not item[0][0], len(item[1])))[:_TABLE_ROWS]
    shown.sort(key=lambda item: item[1][0])
    rows = [("RANKS", "", "REPORTED", "COMPLETED/ENQUEUED", "END")]
    rows += [(rank_ranges(ranks), *cells) for cells, ranks in shown]
    columns = [[printable(cell, 60) for cell in column] for column in zip(*rows, strict=True)]
    columns = [column for column in columns if set(column[1:]) - {"", "-"}]
    widths = [max(map(len, column)) for column in columns]
    for line in zip(*columns, strict=True):
        yield "  ".join(map(str.ljust, line, widths)).rstrip()
    if len(alike) > len(shown):
        yield f"... and {len(alike) - len(shown)} more rows; --format json has every rank"


def _or_dash(number: int | None) -> str:
    return "-" if number is None else str(number)


def _printable(evidence: Citation) -> Citation:
    return Citation(printable(evidence.file, _PATH_CHARS), evidence.line, printable(evidence.text, 400))


def _cite(evidence: Citation) -> str:
    return f"{evidence.file}{f':{evidence.line}' if evidence.line else ''}: {evidence.text}"
