"""Many short jobs through one daemon: its memory, descriptors, threads and series must return to where they began.

Most jobs are a real process with the real probe over a fake torch, and a log of its own. Beside them, jobs of real
PyTorch run one after another on the NCCL stand-in, with the backend that it has: choose the other with TORCH.
The baseline is taken after a first batch, once the allocator has seen the daemon at its fullest.
"""

import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from benchmarks.common import arguments, light_ranks, progress, resident_mib, show
from lab.daemon import LIVE_COLLECTORS, Daemon
from lab.jobs import Job
from lab.platforms import StandIn, nccl_backend

SCRAPE_EVERY = 3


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


def run_real_jobs(done: threading.Event) -> set[str]:
    """Returns their names. By turns they finish, lose a rank, and are killed whole."""
    names: set[str] = set()
    while not done.is_set():
        with (
            tempfile.TemporaryDirectory() as folder,
            StandIn(folder) as platform,
            Job(folder, "--pace=0.3", ranks=2, platform=platform, forks=True) as job,
        ):
            job.wait_for_steps(25)
            if len(names) % 3 == 0:
                job.finish()
            elif len(names) % 3 == 1:
                job.inject("sigkill", 1)
                job.process.wait(120)
            names.add(job.name)
    return names


def run_jobs(daemon: Daemon, folder: Path, jobs: int, at_once: int) -> list[str]:
    """Returns how many light jobs, and how many real ones, the daemon was seen to export."""
    seen: set[str] = set()
    done = threading.Event()

    def run_light_jobs() -> None:
        try:
            with light_ranks(folder, jobs=jobs, ranks=1, groups=1, seconds=8, at_once=at_once) as runner:
                for _ in progress(runner.stdout, "jobs", jobs):
                    if done.is_set():
                        return
        finally:
            done.set()

    with ThreadPoolExecutor(2) as pool:
        light_run, real = pool.submit(run_light_jobs), pool.submit(run_real_jobs, done)
        try:
            while wait([light_run, real], timeout=SCRAPE_EVERY).not_done:
                seen.update(daemon.scrape().by("training_job", "nccl_world_size"))
        finally:
            done.set()
    light_run.result()
    light = sum(name.startswith("light-") for name in seen)
    return [f"{light} of {jobs}", f"{len(seen & real.result())} of {len(real.result())}"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=300)
    options = parser.parse_args()
    if reason := StandIn.why_unavailable():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder, Daemon("--job.retention=4s", collectors=LIVE_COLLECTORS) as daemon:
        rows = [["at start", "", "", *footprint(daemon)]]
        for name, jobs in (("baseline", options.jobs // 4), ("at the end", options.jobs)):
            seen = run_jobs(daemon, Path(folder), jobs, options.at_once)
            rows.append([name, *seen, *footprint(daemon)])
        dropped = {tuple(s.labels.values()): s.value for s in daemon.scrape().select("nccl_exporter_dropped_total")}
    columns = ("when", "light jobs seen", f"jobs on {nccl_backend()} seen", "MiB", "descriptors", "threads", "series")
    show("The daemon, once every job has expired", columns, rows)
    print(f"dropped input: {dropped or 'none'}")


if __name__ == "__main__":
    main()
