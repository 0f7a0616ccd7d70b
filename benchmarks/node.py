"""What the daemon and its NVML child cost: idle, on a full node, and on ten times that.

The GPUs are the fake library's, and the ranks are the real probe over a fake torch. Prometheus's scrape every
15 s is included. One log in ten gets a line each second. The previous release's daemon watches the same node at the
same time, because a shared machine's speed drifts too much for one figure to be compared with another day's.
"""

import json
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import (
    PREVIOUS_RELEASE,
    arguments,
    code_of,
    cpu_seconds,
    light_ranks,
    pause,
    progress,
    resident_mib,
    show,
    with_children,
)
from lab.daemon import Daemon
from lab.fake_nvml import FakeNvml
from lab.light_ranks import timeout_line
from lab.servers import fetch, wait_until
from nccl_exporter.sources.logs.reader import BYSTANDER_AFTER_SECONDS
from nccl_exporter.sources.stacks import find_py_spy

GROUPS = 6
# Ranks, and log files besides theirs. Ten times the ranks have ten times the groups in all.
NODES = {"idle": (0, 0), "full": (8, 192), "ten times": (80, 1920)}


def scrape_seconds(daemon: Daemon) -> float:
    request = urllib.request.Request(f"{daemon.url}/metrics", headers={"Accept-Encoding": "gzip"})
    started = time.perf_counter()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    return time.perf_counter() - started


def line_delays(daemon: Daemon, log: Path, chance: random.Random) -> list[float]:
    """Of the log's first sign of training, and of its second."""
    delays = []
    for rank in range(2):
        time.sleep(chance.uniform(0, 1))
        with log.open("a") as file:
            file.write(timeout_line(rank, 1))
        written = time.perf_counter()
        series = f'nccl_watchdog_timeouts_total{{rank="{rank}",training_job="{log}"'
        wait_until(lambda series=series: series in fetch(f"{daemon.url}/metrics"), "the line", interval=0.05)
        delays.append(time.perf_counter() - written)
    return delays


def measure(folder: Path, ranks: int, files: int, seconds: int, chance: random.Random) -> list[str]:
    logs = [folder / "logs" / f"pod-{index}" / "out.log" for index in range(files)]
    for log in logs:
        log.parent.mkdir(parents=True)
        log.write_text("serving\n")
    nvml = FakeNvml(folder / "nvml", gpus=8)
    with ExitStack() as stack:
        released = {"PYTHONPATH": str(stack.enter_context(code_of(PREVIOUS_RELEASE)))}
        daemon, old = daemons = [
            stack.enter_context(Daemon("--logs", folder / "logs", collectors=None, env=nvml.env | code))
            for code in ({}, released)
        ]
        if ranks:
            stack.enter_context(light_ranks(folder, jobs=ranks // 8, ranks=8, groups=GROUPS, seconds=9999, at_once=99))
        for each in daemons:
            each.wait_for(
                lambda m: (
                    len(m.select("nccl_last_completed_seqnum")) == ranks * GROUPS
                    and m.value("nccl_exporter_log_files") == files + ranks
                    and m.select("nccl_gpu_power_watts")
                ),
                "exactly this node to be in sight: no other training job may run on the machine",
            )
        pause(round(BYSTANDER_AFTER_SECONDS) + 5, "settling")
        before, started = seconds_by_thread(daemon), time.monotonic()
        share, old_share = shares_of_a_core(daemons, logs[::10], seconds)
        show_profile(seconds_by_thread(daemon) - before, time.monotonic() - started, ranks)
        memory, old_memory = (sum(map(resident_mib, with_children(each.process.pid))) for each in daemons)
        old.stop()
        series = len(daemon.scrape().samples)
        scrape = statistics.median(scrape_seconds(daemon) for _ in range(20))
        delays = [line_delays(daemon, log, chance) for log in chance.sample(logs, min(files, 8))]
    costs = [f"{share:.2%} ({old_share:.2%})", f"{memory:.1f} ({old_memory:.1f})"]
    return [
        *costs,
        str(series),
        f"{scrape * 1000:.1f}",
        ", ".join(f"{max(each):.2f}" for each in zip(*delays, strict=True)),
    ]


def shares_of_a_core(daemons: list[Daemon], busy_logs: list[Path], seconds: int) -> list[float]:
    families = [with_children(daemon.process.pid) for daemon in daemons]
    before, started = [sum(map(cpu_seconds, pids)) for pids in families], time.monotonic()
    for second in progress(range(seconds), "measuring"):
        for log in busy_logs:
            with log.open("a") as file:
                file.write(f"GET /healthz 200 {second}\n")
        for turn, daemon in enumerate(daemons):
            if second % 15 == 7 * turn:  # apart, or the first would warm the caches for the second
                scrape_seconds(daemon)
        time.sleep(1)
    elapsed = time.monotonic() - started
    return [(sum(map(cpu_seconds, pids)) - used) / elapsed for pids, used in zip(families, before, strict=True)]


def seconds_by_thread(daemon: Daemon) -> Counter[str]:
    """Threads that share a name are added up. Only py-spy can tell their names from outside."""
    pid, used = daemon.process.pid, Counter()
    dump = subprocess.check_output([find_py_spy(), "dump", "--json", "--pid", str(pid)])
    for thread in json.loads(dump):
        schedstat = Path(f"/proc/{pid}/task/{thread['os_thread_id']}/schedstat").read_text()
        used[thread["thread_name"]] += int(schedstat.split()[0]) / 1e9
    used["the NVML child"] = sum(map(cpu_seconds, with_children(pid))) - cpu_seconds(pid)
    return used


def show_profile(used: Counter[str], seconds: float, ranks: int) -> None:
    rows = [(name, f"{spent / seconds * 1e6:.0f}") for name, spent in used.most_common()]
    show(f"Where the CPU goes, with {ranks} ranks", ("thread", "microseconds in each second"), rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--node", choices=NODES, action="append", help="default: all")
    options = parser.parse_args()
    rows = []
    for name in options.node or NODES:
        ranks, files = NODES[name]
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(Path(folder), ranks, files, options.seconds, random.Random(options.seed))
        rows.append([name, ranks, files + ranks, *figures])
    columns = ("node", "ranks", "logs", "of a core", "MiB", "series", "scrape ms", "slowest first, later line s")
    show(f"The daemon and its child, with 8 GPUs (in brackets, that of {PREVIOUS_RELEASE})", columns, rows)


if __name__ == "__main__":
    main()
