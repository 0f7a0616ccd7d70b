"""The running daemon against mtail and `grep -F`, in bytes of log per CPU-second.

The previous release's daemon takes its turn too. All four must count the same watchdog timeouts. grep only finds
those lines, so it shows the limit.
"""

import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import PREVIOUS_RELEASE, arguments, code_of, cpu_seconds, progress, show
from benchmarks.log_corpus import KINDS, write_log
from lab.daemon import Daemon, Metrics
from lab.servers import wait_until
from lab.toolchain import find_program

TARGETS = {"mixed": 20, "cri": 8, "collectives": 3, "errors": 4}  # times mtail
FIRST_LINE = b"hello\n"


def run_daemon(log: Path, code: Path | None = None) -> tuple[float, int]:
    """CPU seconds and timeouts. Start-up is left out; the scrapes that wait for the end are not."""
    env = {"PYTHONPATH": str(code)} if code else None
    with tempfile.TemporaryDirectory(dir=log.parent) as folder, Daemon("--logs", folder, env=env) as daemon:
        daemon.wait_for(lambda metrics: metrics.value("nccl_exporter_collector_up", collector="logs"), "the source")
        Path(folder, "first.log").write_bytes(FIRST_LINE)  # The patterns are compiled for the first line ever read.
        time.sleep(2)
        started = cpu_seconds(daemon.process.pid)
        log.touch()  # A new file is read in full, an old one only from its tail.
        Path(folder, log.name).hardlink_to(log)

        def finished() -> bool:
            return daemon.scrape().value("nccl_exporter_log_read_bytes_total") == len(FIRST_LINE) + log.stat().st_size

        wait_until(finished, "the whole log to be read", timeout=600, interval=1)
        seconds = cpu_seconds(daemon.process.pid) - started
        return seconds, total(daemon.scrape(), "nccl_watchdog_timeouts_total")


def run_mtail(log: Path, program: Path) -> tuple[float, int]:
    flags = ["--one_shot", "--one_shot_format=prometheus", "--logtostderr", "--progs", program, "--logs", log]
    seconds, output = run_to_end(find_program("mtail"), *flags)
    return seconds, total(Metrics(output), "timeouts_total")


def run_grep(log: Path) -> tuple[float, int]:
    seconds, output = run_to_end("grep", "-F", "-c", "Watchdog caught collective operation timeout", log)
    return seconds, int(output)


def run_to_end(*command: object) -> tuple[float, str]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def total(metrics: Metrics, name: str) -> int:
    return int(sum(sample.value for sample in metrics.select(name)))


def measure(log: Path, rounds: int, program: Path, released: Path) -> tuple[dict[str, list[float]], int]:
    """Each contender's MB per CPU-second in each round, and the number of timeouts."""
    contenders = [
        ("daemon", run_daemon),
        ("released", partial(run_daemon, code=released)),
        ("mtail", partial(run_mtail, program=program)),
        ("grep", run_grep),
    ]
    speeds: dict[str, list[float]] = {name: [] for name, _ in contenders}
    counts = set()
    turns = [turn for number in range(rounds) for turn in contenders[:: -1 if number % 2 else 1]]
    for name, run in progress(turns, log.stem):
        seconds, timeouts = run(log)
        speeds[name].append(log.stat().st_size / 1e6 / seconds)
        counts.add((name, timeouts))
    if len({timeouts for _, timeouts in counts}) > 1:
        sys.exit(f"the contenders count different timeouts in the {log.stem} log: {sorted(counts)}")
    return speeds, timeouts


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The median of the rounds, and their range."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--megabytes", type=int, default=100, help="the size of each log")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kind", choices=KINDS, action="append", help="default: all")
    parser.add_argument("--log", type=Path, action="append", default=[], help="a log of your own, in place of those")
    parser.add_argument("--program", type=Path, default=Path(__file__).with_suffix(".mtail"), help="mtail's")
    options = parser.parse_args()
    if not find_program("mtail"):
        sys.exit("mtail is not installed; `python -m lab.toolchain` fetches it")
    rows = []
    with tempfile.TemporaryDirectory() as folder, code_of(PREVIOUS_RELEASE) as released:
        for kind in options.log or options.kind or KINDS:
            log = Path(folder, f"{Path(kind).stem}.log")
            if options.log:
                shutil.copy(kind, log)
            else:
                write_log(log, kind, options.megabytes * 1_000_000, options.seed)
            speeds, timeouts = measure(log, options.rounds, options.program, released)
            log.unlink()
            medians = (f"{statistics.median(speed):.1f}" for speed in speeds.values())
            ratios = (ratio(speeds["daemon"], speeds[other]) for other in ("released", "mtail"))
            rows.append([log.stem, timeouts, *medians, *ratios, TARGETS.get(log.stem, "")])
    contenders = ("daemon", PREVIOUS_RELEASE, "mtail", "grep -F")
    columns = ("log", "timeouts", *contenders, f"daemon / {PREVIOUS_RELEASE}", "daemon / mtail", "target")
    show(f"MB per CPU-second, median of {options.rounds} rounds", columns, rows)


if __name__ == "__main__":
    main()
