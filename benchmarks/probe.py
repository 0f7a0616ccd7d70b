"""What the probe costs a rank: CPU, memory, step time and its longest pause.

Whole runs with and without the probe alternate. Runs differ from each other by more than the probe costs, so
one long run then holds the probe still for every other stretch of steps, and compares neighbours.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from benchmarks.common import arguments, progress, resident_mib, show
from tests.support.daemon import EXPORTER
from tests.support.servers import free_port

WARM_UP_SECONDS = 10
STRETCH_STEPS = 20


def probe_cpu_seconds() -> float:
    threads = [task for task in Path("/proc/self/task").iterdir() if "nccl_probe" in (task / "comm").read_text()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in threads) / 1e9


def be_rank(seconds: float, in_turns: bool, seed: int) -> dict[str, Any]:
    """A one-rank DDP job, so that it has a core to itself. Its Python is busy, which is the worst case for the GIL."""
    import gc

    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(24)))
    model, batch = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.5), torch.randn(32, 128)

    def stretch() -> float:
        started = time.perf_counter()
        for _ in range(STRETCH_STEPS):
            model(batch).sum().backward()
        return (time.perf_counter() - started) / STRETCH_STEPS

    def stretches(seconds: float) -> list[float]:
        deadline = time.monotonic() + seconds
        return [stretch() for _ in iter(lambda: time.monotonic() < deadline, False)]

    stretches(WARM_UP_SECONDS)
    cpu, started = probe_cpu_seconds(), time.monotonic()
    result: dict[str, Any] = {"step": statistics.fmean(stretches(60 if in_turns else seconds))}
    result.update(cpu=(probe_cpu_seconds() - cpu) / (time.monotonic() - started), mib=resident_mib(os.getpid()))
    if in_turns:
        runner = next(thing for thing in gc.get_objects() if type(thing).__name__ == "Runner")
        chance, deadline = random.Random(seed), time.monotonic() + seconds
        result["pairs"] = []
        while time.monotonic() < deadline:
            pair = {}
            for held in chance.sample((False, True), 2):
                with runner._lock if held else nullcontext():
                    # Ticks and dumps that were held back fall into this first stretch, which is not counted.
                    stretch()
                    pair[held] = statistics.fmean(stretches(1))
            result["pairs"].append((pair[False], pair[True]))
        with runner._lock:
            result["pause"] = max(dump_seconds(runner._probe) for _ in range(30))
    return result


def dump_seconds(probe: Any) -> float:
    """An entry dump of a full ring, and its reading: the longest that the probe can hold the GIL."""
    started = time.thread_time()
    probe._read_entries(time.monotonic())
    return time.thread_time() - started


def run(probed: bool, *flags: object) -> dict[str, Any]:
    command = [*([EXPORTER, "run", "--"] if probed else []), sys.executable, "-m", "benchmarks.probe", *map(str, flags)]
    # The same ring either way, or the probe's shorter one would pay for its memory.
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "512"}
    return json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)


def slowdown(pairs: list[tuple[float, float]]) -> str:
    """The mean, with its 95% confidence interval."""
    changes = [with_probe / without - 1 for with_probe, without in pairs]
    student = 1.96 + 2.4 / (len(changes) - 1) + 3 / (len(changes) - 1) ** 2  # within 1% from four pairs on
    margin = student * statistics.stdev(changes) / math.sqrt(len(changes))
    return f"{statistics.fmean(changes):+.2%} +- {margin:.2%} ({len(pairs)} pairs)"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--pairs", type=int, default=6, help="of whole runs")
    parser.add_argument("--seconds", type=int, default=300, help="of the long run")
    parser.add_argument("--rank", choices=("plain", "in-turns"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        print(json.dumps(be_rank(options.seconds, options.rank == "in-turns", options.seed)))
        return
    runs = [
        {probed: run(probed, "--rank=plain", "--seconds=20") for probed in (pair % 2 == 0, pair % 2 == 1)}
        for pair in progress(range(options.pairs), "whole runs")
    ]
    long = run(True, "--rank=in-turns", f"--seconds={options.seconds}", f"--seed={options.seed}")
    rows = [
        ("CPU of its thread", f"{long['cpu']:.3%} of a core"),
        ("memory", f"{statistics.median(pair[True]['mib'] - pair[False]['mib'] for pair in runs):.1f} MiB"),
        ("step time, whole runs", slowdown([(pair[True]["step"], pair[False]["step"]) for pair in runs])),
        ("step time, within one run", slowdown(long["pairs"])),
        ("longest pause", f"{long['pause'] * 1000:.1f} ms"),
    ]
    show(f"The probe, on a step of {long['step'] * 1000:.1f} ms", ("cost", "measured"), rows)


if __name__ == "__main__":
    main()
