"""Many short jobs through one daemon: its memory, descriptors, threads and series must return to where they began.

Each job is a real process with the real probe over a fake torch, and a log of its own. The baseline is taken
after a first batch, once the allocator has seen the daemon at its fullest.
"""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.common import arguments, light_ranks, progress, resident_mib, show
from lab.daemon import LIVE_COLLECTORS, Daemon


def footprint(daemon: Daemon) -> list[object]:
    metrics = daemon.wait_for(
        lambda m: not m.select("nccl_world_size") and m.value("nccl_exporter_log_files") == 0,
        "every job to expire: no other training job may run on the machine",
        timeout=240,
    )
    time.sleep(5)
    pid = daemon.process.pid
    counts = (len(os.listdir(f"/proc/{pid}/{folder}")) for folder in ("fd", "task"))
    return [f"{resident_mib(pid):.1f}", *counts, len(metrics.samples)]


def run_jobs(daemon: Daemon, folder: Path, jobs: int, at_once: int) -> int:
    """Returns how many of them the daemon was seen to export."""
    seen: set[str] = set()
    scraped = 0.0

    def note() -> bool:
        exported = daemon.scrape().by("training_job", "nccl_world_size")
        seen.update(exported)
        return bool(exported)

    with light_ranks(folder, jobs=jobs, ranks=1, groups=1, seconds=8, at_once=at_once) as runner:
        for _ in progress(runner.stdout, "jobs", jobs):
            if time.monotonic() - scraped > 4:
                scraped = time.monotonic()
                note()
    note()
    return len(seen)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Daemon("--job.retention=4s", collectors=LIVE_COLLECTORS) as daemon:
        rows = [["at start", "", *footprint(daemon)]]
        for name, jobs in (("baseline", options.jobs // 4), ("at the end", options.jobs)):
            seen = run_jobs(daemon, Path(folder), jobs, options.at_once)
            rows.append([name, f"{seen} of {jobs}", *footprint(daemon)])
        dropped = {tuple(s.labels.values()): s.value for s in daemon.scrape().select("nccl_exporter_dropped_total")}
    show(
        "The daemon, once every job has expired", ("when", "jobs seen", "MiB", "descriptors", "threads", "series"), rows
    )
    print(f"dropped input: {dropped or 'none'}")


if __name__ == "__main__":
    main()
