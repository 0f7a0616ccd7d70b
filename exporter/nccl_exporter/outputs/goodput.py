"""What `nccl-exporter goodput` prints."""

import csv
import io
from collections.abc import Iterator, Sequence

import msgspec
from rich.cells import cell_len

from nccl_exporter.events.base import JobKey
from nccl_exporter.goodput.phases import Happening, Phase
from nccl_exporter.goodput.totals import Period, Total, added_up
from nccl_exporter.inspection.formats import job_title
from nccl_exporter.text import printable

# What each phase is, and what would cut it.
PHASE_WORDS = {
    Phase.TRAINING: ("taking steps that were kept", ""),
    Phase.STARTING: ("starting up", "Cache images, data and compiled kernels on the nodes."),
    Phase.CHECKPOINTING: ("saving checkpoints", "Save in the background, from every rank at once, or less often."),
    Phase.WAITING: ("waiting for data or input", "`nccl-exporter inspect JOB` shows which line waits."),
    Phase.PAUSED: ("held up by evaluation, other work or a debugger", "Evaluate less often, or in a job of its own."),
    Phase.STALLED: ("hanging", "Let the responder restart a stalled job, or shorten its collective timeout."),
    Phase.RESTARTING: ("between two attempts", "Shorten the launcher's wait before it starts the ranks again."),
    Phase.REDONE: ("repeating steps that a restart lost", "Save checkpoints more often."),
    Phase.UNKNOWN: ("out of sight", "Run jobs with the probe, and `nccl-exporter doctor` on their nodes."),
}
_ROWS_SHOWN, _INTERVALS_SHOWN, _NAME_WIDTH = 40, 5, 60
_FIRST_TURN_WITHIN = 90.0
_NOT_KNOWN = "?"


def caveats(period: Period) -> list[str]:
    found = []
    if period.covered < period.asked - _FIRST_TURN_WITHIN:
        found.append(
            f"Prometheus holds only the last {_length(period.covered)} of the {_length(period.asked)} asked for. "
            "The time before that is not counted."
        )
    if period.missing:
        found.append(f"Prometheus recorded nothing for about {_length(period.missing)}. That time is not counted.")
    if blind := sum(not job.knows_redone for job in period.jobs):
        found.append(
            f"Redone is not known for {blind:,} job{'s' * (blind > 1)} that failed with no step in the log, "
            "or then counted from 0 in spite of a checkpoint. Any steps done twice there count as training."
        )
    return found


def as_text(period: Period, rows: Sequence[Total]) -> str:
    if not rows:
        return "\n".join([f"No job held a GPU in the last {_length(period.covered)}.", *caveats(period), ""])
    everything = added_up(JobKey("", ""), rows)
    table = [["JOB" if rows[0].key.name else "NAMESPACE", "GPU-HOURS", "LOST", *(phase.upper() for phase in Phase)]]
    table += [_cells(printable(_name(row), _NAME_WIDTH), row) for row in rows[:_ROWS_SHOWN]]
    if rest := rows[_ROWS_SHOWN:]:
        table.append(_cells(f"({len(rest):,} more)", added_up(JobKey("", ""), rest)))
    if len(rows) > 1:
        table.append(_cells("(all)", everything))
    lines = [*_aligned(table), "", *_largest_loss(everything, rows), *_intervals(period.jobs), *caveats(period)]
    return "\n".join(lines).rstrip() + "\n"


def as_json(period: Period, rows: Sequence[Total]) -> str:
    document = {
        "version": 1,
        "seconds_asked": round(period.asked),
        "seconds_covered": round(period.covered - period.missing),
        "caveats": caveats(period),
        "rows": [
            {"training_namespace": row.key.namespace, "training_job": row.key.name, "gpu_hours": _gpu_hours(row)}
            | _figures(row)
            for row in rows
        ],
    }
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def as_csv(period: Period, rows: Sequence[Total]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    figures = "goodput", "redone_is_known", "failures", "saves", "best_checkpoint_interval_seconds"
    writer.writerow(["training_namespace", "training_job", *(f"{phase}_gpu_hours" for phase in Phase), *figures])
    for row in rows:
        writer.writerow([*map(_no_formula, row.key), *_gpu_hours(row).values(), *map(_figures(row).get, figures)])
    return text.getvalue()


def _no_formula(name: str) -> str:
    """A spreadsheet runs a cell that begins so, even in quotes."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name, 1000)


def _gpu_hours(row: Total) -> dict[str, float]:
    return {phase.value: round(seconds / 3600, 6) for phase, seconds in row.gpu_seconds.items()}


def _figures(row: Total) -> dict[str, object]:
    intervals = row.intervals()
    return {
        "goodput": round(row.share(Phase.TRAINING), 4),
        "redone_is_known": row.knows_redone,
        "failures": round(row.happenings[Happening.FAILURE]),
        "saves": round(row.happenings[Happening.SAVE]),
        "best_checkpoint_interval_seconds": intervals and round(intervals.best),
    }


def _name(row: Total) -> str:
    return job_title(*row.key) if row.key.name else row.key.namespace or "(none)"


def _cells(name: str, row: Total) -> list[str]:
    shares = {phase: f"{row.share(phase):.1%}" if row.gpu_seconds[phase] else "-" for phase in Phase}
    if not row.knows_redone:
        shares[Phase.REDONE] = shares[Phase.REDONE].strip("-") + _NOT_KNOWN
    return [name, _hours(row.held), _hours(row.lost), *shares.values()]


def _aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for name, *figures in table:
        yield "  ".join([name + " " * (widths[0] - cell_len(name)), *map(str.rjust, figures, widths[1:])])


def _largest_loss(everything: Total, rows: Sequence[Total]) -> Iterator[str]:
    phase = everything.largest_loss
    if seconds := everything.gpu_seconds[phase]:
        worst = max(rows, key=lambda row: row.gpu_seconds[phase])
        part = f", {_hours(worst.gpu_seconds[phase])} of them in {printable(_name(worst))}" if len(rows) > 1 else ""
        meaning, remedy = PHASE_WORDS[phase]
        yield f"The largest loss is {phase}: {_hours(seconds)} GPU-hours {meaning}{part}. {remedy}"


def _intervals(jobs: Sequence[Total]) -> Iterator[str]:
    advised = [(job, intervals) for job in jobs if (intervals := job.intervals())]
    for job, intervals in advised[:_INTERVALS_SHOWN]:
        yield (
            f"{printable(_name(job))} saved every {_length(intervals.present)} of training, and failed "
            f"{job.happenings[Happening.FAILURE]:,.0f} times. Saving every {_length(intervals.best)} would lose least."
        )


def _hours(seconds: float) -> str:
    hours = seconds / 3600
    return f"{hours:,.{0 if hours >= 100 else 1 if hours >= 1 else 2}f}"


def _length(seconds: float) -> str:
    size, unit = next((each for each in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * each[0]), (1, "s"))
    return f"{round(seconds / size, int(size > 60)):g} {unit}"
