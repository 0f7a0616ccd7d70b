"""The tables that `status` and `doctor` print. Text from a job is never read as markup."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from rich.console import Console
from rich.table import Table

from nccl_exporter.outputs.summary import RANK_COLUMNS, NodeSummary

_LEVEL_STYLES = {"ok": "blue", "note": "dim", "FIX": "bold dark_orange"}


class Check(NamedTuple):
    level: Literal["ok", "note", "FIX"]
    subject: str
    finding: str


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def print_status(summary: NodeSummary, caveats: Sequence[str] = ()) -> None:
    console = _console()
    for job in sorted(summary.jobs, key=lambda job: not job.stalled):
        console.print(f"{job.title}: {job.heading}", style="bold dark_orange" if job.stalled else "bold")
        if job.ranks:
            table = Table(box=None, pad_edge=False)
            for column in RANK_COLUMNS:
                table.add_column(column, overflow="fold")
            for rank in job.ranks:
                table.add_row(*rank.cells(), style="bold dark_orange" if rank.suspect else None)
            _print_table(console, table)
        for notice, is_alarm in job.notices():
            console.print(notice, style="bold dark_orange" if is_alarm else "dim")
        console.print()
    if not summary.jobs:
        console.print(f"No training job is in sight on {summary.node}.")
    for reason in (*caveats, *summary.blind_spots()):
        console.print(f"Partial view: {reason}.")


def print_checks(checks: Iterable[Check]) -> None:
    table = Table(box=None, pad_edge=False, show_header=False)
    for _ in Check._fields:
        table.add_column(overflow="fold")
    for check in checks:
        table.add_row(*check, style=_LEVEL_STYLES[check.level] if check.level != "ok" else None)
    _print_table(_console(), table)


def _print_table(console: Console, table: Table) -> None:
    with console.capture() as captured:
        console.print(table)
    console.file.writelines(line.rstrip() + "\n" for line in captured.get().splitlines())
