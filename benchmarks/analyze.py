"""The time and peak memory of `nccl-exporter analyze` on inputs far larger than usual."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import arguments, progress, run_measured, show
from benchmarks.log_corpus import write_log
from lab.daemon import EXPORTER
from lab.log_lines import OOM, cpp, timeout

MEGABYTE = 1_000_000
MEBIBYTES_ALLOWED = 150
RANKS, SILENT_RANK = 16_384, 9_001


class Case(NamedTuple):
    name: str
    write: Callable[[Path, int], None]
    is_right: Callable[[dict], bool]
    seconds_allowed: float = float("inf")


def repeated(kind: str, blocks: int) -> Callable[[Path, int], None]:
    """Generating a gigabyte takes far longer than reading it, so one block of 50 MB is written many times."""

    def write(path: Path, seed: int) -> None:
        block = path.with_suffix(".block")
        write_log(block, kind, 50 * MEGABYTE, seed)
        with path.open("wb") as file:
            subprocess.run(["cat", *[block] * blocks], stdout=file, check=True)

    return write


def one_line(filler: str) -> Callable[[Path, int], None]:
    def write(path: Path, seed: int) -> None:
        with path.open("w") as file:
            file.writelines([filler * (MEGABYTE // len(filler))] * 100)
            file.write(f" {cpp(3)}{OOM}")

    return write


def many_ranks(path: Path, seed: int) -> None:
    with path.open("w") as file:
        file.writelines(timeout(rank, time="10:00:00") for rank in range(RANKS) if rank != SILENT_RANK)


CASES = (
    Case("1 GB, mixed", repeated("mixed", 20), lambda report: report["failed"] and report["last_step"] > 0),
    Case("100 MB of errors", repeated("errors", 2), lambda report: report["failed"]),
    Case("100 MB on one line", one_line("x"), lambda report: report["suspect_ranks"] == [3]),
    Case("100 MB of steps on one line", one_line("step 5 loss 1.5 "), lambda report: report["suspect_ranks"] == [3]),
    Case(f"{RANKS:,} ranks time out", many_ranks, lambda report: report["suspect_ranks"] == [SILENT_RANK], 5),
)


def main() -> None:
    parser = arguments(__doc__)
    options = parser.parse_args()
    rows = []
    for case in progress(CASES, "analyze"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "job.log")
            case.write(path, options.seed)
            output, seconds, peak = run_measured(EXPORTER, "analyze", "--format=json", path)
            report = json.loads(output)
            met = peak < MEBIBYTES_ALLOWED and seconds < case.seconds_allowed
            figures = f"{path.stat().st_size / MEGABYTE:.0f} {seconds:.1f} {peak:.0f}".split()
            rows.append(
                [case.name, *figures, "right" if case.is_right(report) else "WRONG", "met" if met else "missed"]
            )
    show("analyze", ("input", "MB", "seconds", "peak MiB", "verdict", "target"), rows)


if __name__ == "__main__":
    main()
