"""Writes the result of `analyze`, for a person or as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from nccl_exporter.events.logs import Cause
from nccl_exporter.outputs.report_advice import ADVICE, HALTED_ADVICE, NCCL2_RECORDER, RECORDER, STALL_ADVICE
from nccl_exporter.postmortem.analysis import Analysis
from nccl_exporter.postmortem.citations import Citation
from nccl_exporter.postmortem.failure import describe_exit
from nccl_exporter.text import name_ranks, printable, rank_ranges

SCHEMA_VERSION = 1
_TABLE_ROWS = 20
_PATH_CHARS = 4096


def as_json(analysis: Analysis, notes: Sequence[str]) -> str:
    return msgspec.json.encode(as_fields(analysis, notes)).decode() + "\n"


def as_fields(analysis: Analysis, notes: Sequence[str]) -> dict[str, object]:
    account = analysis.account
    return {
        "schema_version": SCHEMA_VERSION,
        "failed": account.failed,
        "cause": account.cause,
        "suspect_ranks": account.suspect_ranks,
        "suspect_nodes": [printable(node) for node in _suspect_nodes(analysis)],
        "assumption": account.assumption,
        "resumed": account.resumed,
        "last_step": analysis.last_step,
        "non_finite_losses": analysis.non_finite_losses,
        "timeouts": analysis.timeouts,
        "seqnums": analysis.seqnums,
        "exits": [{"rank": rank, "code": code} for rank, code in analysis.exit_codes.items()],
        "evidence": [_printable(evidence) for evidence in account.citations],
        "next_steps": _next_steps(analysis),
        "notes": [printable(note, _PATH_CHARS) for note in notes],
    }


def as_text(analysis: Analysis, notes: Sequence[str]) -> str:
    account = analysis.account
    sections = {
        "Ranks": list(_table(analysis)),
        "Evidence": [_cite(_printable(evidence)) for evidence in account.citations],
        "Next steps": [f"{number}. {step}" for number, step in enumerate(_next_steps(analysis), 1)],
        "Notes": [printable(note, _PATH_CHARS) for note in notes],
    }
    lines = list(_summary(analysis))
    for title, rows in sections.items():
        if rows:
            lines += ["", title, *(f"  {row}" for row in rows)]
    return "\n".join(lines) + "\n"


def _suspect_nodes(analysis: Analysis) -> list[str]:
    """Only a bundle tells where a rank ran."""
    verdict = analysis.account.verdict
    return [verdict.node] if verdict.node else analysis.saved.nodes_of(verdict.suspects) if analysis.saved else []


def _next_steps(analysis: Analysis) -> list[str]:
    account = analysis.account
    if account.is_stall and account.cause is Cause.COLLECTIVE_TIMEOUT:
        return [STALL_ADVICE.get(account.verdict.reason, HALTED_ADVICE)]
    steps = [step for step in ADVICE[account.cause].steps if step != RECORDER or not analysis.has_dumps]
    return [NCCL2_RECORDER if step == RECORDER and analysis.on_nccl2 else step for step in steps]


def _summary(analysis: Analysis) -> Iterator[str]:
    account = analysis.account
    advice = ADVICE[account.cause]
    if account.failed:
        yield f"FAILED: {'the job stalled' if account.is_stall else advice.headline} ({account.cause})"
        suspects = printable(name_ranks(account.suspect_ranks)) if account.suspect_ranks else "none can be named"
        if nodes := printable(", ".join(_suspect_nodes(analysis))):
            suspects = f"{suspects} on {nodes}" if account.suspect_ranks else f"node {nodes}"
        yield f"Suspect: {suspects}" + (f", assuming that {account.assumption}" if account.assumption else "")
        if account.citations:
            yield "Why: " + "; ".join(_printable(item).text for item in account.citations[: account.reason_items])
    else:
        yield f"OK: {advice.headline}"
        if analysis.last_step is not None and not analysis.finished:
            yield "This does not rule out a hang, which logs nothing until its timeout."
    if account.resumed:
        yield f"The job was started again after {'this' if account.failed else 'a'} failure, and has not failed since."
    if analysis.last_step is not None:
        yield f"Last step: {analysis.last_step}"
    if analysis.non_finite_losses:
        yield f"Losses that were NaN or infinite: {analysis.non_finite_losses}"


def _table(analysis: Analysis) -> Iterator[str]:
    """One row for all ranks that have the same to show."""
    suspects = set(analysis.account.suspect_ranks)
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
