"""What the benchmarks share: arguments, progress, tables, and readings of a process."""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.progress import track
from rich.table import Table

T = TypeVar("T")
STATUS = Console(stderr=True)
ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "3be3159"
PREVIOUS_RELEASE = "8d4b085"


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    return parser


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    return track(items, what, total=total, console=STATUS, transient=True)


def pause(seconds: int, what: str) -> None:
    for _ in progress(range(seconds), what):
        time.sleep(1)


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*columns, title=title)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=140, markup=False).print(table)


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else math.nan


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # Linux's id of a process's CPU clock, as in clock_getcpuclockid(3)


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Measured(NamedTuple):
    output: bytes
    seconds: float
    peak_mib: float  # of the largest process


def run_measured(*command: object) -> Measured:
    """A child's peak starts at its parent's size, so a small process comes between."""
    between = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stderr=subprocess.DEVNULL); "
    between += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    started = time.monotonic()
    done = subprocess.run([sys.executable, "-S", "-c", between, *map(str, command)], capture_output=True, check=True)
    return Measured(done.stdout, time.monotonic() - started, int(done.stderr) / 1024)


def with_children(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [pid, *(int(child) for task in tasks for child in (task / "children").read_text().split())]


@contextmanager
def code_of(commit: str, part: str = "exporter") -> Iterator[Path]:
    """One folder of a commit of this repository."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit, part], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder, part)


@contextmanager
def light_ranks(
    folder: Path, *, jobs: int, ranks: int, groups: int, seconds: int, at_once: int
) -> Iterator[subprocess.Popen[bytes]]:
    """Prints a line for each job that it has started."""
    numbers = map(str, (jobs, ranks, groups, seconds, at_once))
    command = [sys.executable, "-m", "lab.light_ranks", str(folder), *numbers]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
