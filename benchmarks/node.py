"""What the daemon and its NVML child cost: idle, on a full node, and on ten times that.

The GPUs are the fake library's, and the ranks are the real probe over a fake torch. Prometheus's scrape every
15 s is included. One log in ten gets a line each second.
"""

import random
import statistics
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import arguments, cpu_seconds, light_ranks, pause, progress, resident_mib, show, with_children
from lab.daemon import Daemon
from lab.fake_nvml import FakeNvml
from lab.light_ranks import timeout_line
from lab.servers import fetch, wait_until
from nccl_exporter.collectors import COLLECTORS

GROUPS = 6
# Ranks, and log files besides theirs. Ten times the ranks have ten times the groups in all.
NODES = {"idle": (0, 0), "full": (8, 192), "ten times": (80, 1920)}


def scrape_seconds(daemon: Daemon) -> float:
    request = urllib.request.Request(f"{daemon.url}/metrics", headers={"Accept-Encoding": "gzip"})
    started = time.perf_counter()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    return time.perf_counter() - started


def line_delay(daemon: Daemon, log: Path, chance: random.Random) -> float:
    time.sleep(chance.uniform(1, 2))
    with log.open("a") as file:
        file.write(timeout_line(0, 1))
    written = time.perf_counter()
    wait_until(lambda: str(log) in fetch(f"{daemon.url}/status"), "the line", interval=0.02)
    return time.perf_counter() - written


def measure(folder: Path, ranks: int, files: int, seconds: int, chance: random.Random) -> list[str]:
    logs = [folder / "logs" / f"pod-{index}" / "out.log" for index in range(files)]
    for log in logs:
        log.parent.mkdir(parents=True)
        log.write_text("serving\n")
    nvml = FakeNvml(folder / "nvml", gpus=8)
    collectors = [name for name in COLLECTORS if name != "kernel"]
    with ExitStack() as stack:
        daemon = stack.enter_context(Daemon("--logs", folder / "logs", collectors=collectors, env=nvml.env))
        if ranks:
            stack.enter_context(light_ranks(folder, jobs=ranks // 8, ranks=8, groups=GROUPS, seconds=9999, at_once=99))
        daemon.wait_for(
            lambda m: (
                len(m.select("nccl_last_completed_seqnum")) == ranks * GROUPS
                and m.value("nccl_exporter_log_files") == files + ranks
                and m.select("nccl_gpu_power_watts")
            ),
            "exactly this node to be in sight: no other training job may run on the machine",
        )
        pause(15, "settling")
        pids = with_children(daemon.process.pid)
        before, started = sum(map(cpu_seconds, pids)), time.monotonic()
        for second in progress(range(seconds), f"{ranks} ranks"):
            for log in logs[::10]:
                with log.open("a") as file:
                    file.write(f"GET /healthz 200 {second}\n")
            if second % 15 == 0:
                scrape_seconds(daemon)
            time.sleep(1)
        share = (sum(map(cpu_seconds, pids)) - before) / (time.monotonic() - started)
        memory, series = sum(map(resident_mib, pids)), len(daemon.scrape().samples)
        scrape = statistics.median(scrape_seconds(daemon) for _ in range(20))
        delay = max((line_delay(daemon, log, chance) for log in chance.sample(logs, min(files, 10))), default=None)
    return [f"{share:.2%}", f"{memory:.1f}", str(series), f"{scrape * 1000:.1f}", f"{delay:.2f}" if delay else ""]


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
    columns = ("node", "ranks", "logs", "of a core", "MiB", "series", "scrape ms", "slowest line s")
    show("The daemon and its child, with 8 GPUs", columns, rows)


if __name__ == "__main__":
    main()
