"""One tenant's log, in which 65,536 ranks time out, and what it costs the daemon and the job next door."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.common import arguments, cpu_seconds, peak_mib, show
from lab import log_lines
from lab.daemon import Daemon
from lab.servers import fetch

STEP_LINES = 40


def write(log: Path, text: str) -> None:
    with log.open("a") as file:
        file.write(text)


def step_cost(daemon: Daemon, log: Path, first: int) -> float:
    """The daemon's median CPU seconds for a step line, at one a second."""
    costs = []
    for step in range(first, first + STEP_LINES):
        before = cpu_seconds(daemon.process.pid)
        write(log, f"step {step} | loss 1.5\n")
        time.sleep(1)
        costs.append(cpu_seconds(daemon.process.pid) - before)
    return statistics.median(costs)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--ranks", type=int, default=65_536)
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder, Daemon("--logs", folder) as daemon:
        huge, neighbour = Path(folder, "huge.out"), Path(folder, "neighbour.out")
        quiet_step = step_cost(daemon, huge, 1)
        write(huge, "".join(log_lines.timeout(rank) for rank in range(ranks)))
        began, counted, scrapes, delays = time.monotonic(), 0.0, [], []
        while counted < ranks and time.monotonic() < began + 300:
            step, written = len(delays) + 1, time.monotonic()
            write(neighbour, f"step {step} | loss 1.5\n")
            while True:
                asked = time.monotonic()
                fetch(f"{daemon.url}/metrics", timeout=60)
                scrapes.append(time.monotonic() - asked)
                metrics = daemon.scrape()
                if metrics.value("nccl_training_step", training_job=str(neighbour)) == step:
                    break
                time.sleep(0.2)
            delays.append(time.monotonic() - written)
            counted = sum(sample.value for sample in metrics.select("nccl_watchdog_timeouts_total"))
        seconds = time.monotonic() - began
        later_step = step_cost(daemon, huge, 200)
        rows = [
            ("timeouts counted", f"{counted:.0f} in {seconds:.0f} s"),
            ("series", len(daemon.scrape().samples)),
            ("most memory", f"{peak_mib(daemon.process.pid):.0f} MiB"),
            ("slowest scrape", f"{max(scrapes):.2f} s"),
            ("slowest step of the neighbour", f"{max(delays):.1f} s"),
            ("CPU for a step line, before and after", f"{quiet_step * 1000:.1f} and {later_step * 1000:.1f} ms"),
        ]
    show(f"A log in which {ranks:,} ranks time out", ("", ""), rows)


if __name__ == "__main__":
    main()
