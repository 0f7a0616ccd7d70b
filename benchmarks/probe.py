"""What the probe costs a rank: CPU, memory, step time and its longest pause.

Two runs of one job, with and without the probe, take turns of a few steps each. A machine's speed drifts by far
more than the probe costs, and only turns this short let both meet the same drift. The CPU time of the probe's threads
is a bound that noise cannot hide: the probe holds the GIL for no longer than that.
"""

import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.common import arguments, progress, resident_mib, show
from lab.daemon import EXPORTER
from lab.jobs import TRAINING, LoneRank
from lab.platforms import TORCH_PYTHON, Gloo, StandIn
from lab.probe_bundle import BUNDLE

WARM_UP_SECONDS = 10

JOBS = {"nccl": (StandIn, False), "nccl-timed": (StandIn, True), "gloo": (Gloo, False)}


class Run(subprocess.Popen[str]):
    def __init__(self, job: str, probed: bool, seed: int, folder: str) -> None:
        kind, timed = JOBS[job]
        platform = kind(tempfile.mkdtemp(dir=folder))
        rank = [TORCH_PYTHON, TRAINING / "busy_rank.py", platform.backend]
        env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONHASHSEED": str(seed), **platform.env}
        env = os.environ | env | {"TORCH_NCCL_ENABLE_TIMING": str(int(timed))}
        command = [*([EXPORTER, "run", "--"] if probed else []), *rank]
        super().__init__(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def turn(self, word: str = "") -> float:
        print(word, file=self.stdin, flush=True)
        return float(self.stdout.readline())

    def probe_cpu_seconds(self) -> float:
        tasks = Path(f"/proc/{self.pid}/task").iterdir()
        first, second = (task for task in tasks if (task / "comm").read_text().startswith(("nccl_probe", "nccl_pace")))
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in (first, second)) / 1e9


def take_turns(runs: list[Run], seconds: float, chance: random.Random) -> list[float]:
    """Each run's mean step time."""
    steps: dict[Run, list[float]] = {run: [] for run in runs}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for run in chance.sample(runs, len(runs)):
            steps[run].append(run.turn())
    return [statistics.fmean(steps[run]) for run in runs]


def measure_pair(job: str, seconds: int, chance: random.Random) -> dict[str, float]:
    seed = chance.randrange(1000)
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(job, True, seed, folder) as probed,
        Run(job, False, seed, folder) as plain,
    ):
        probed.turn(), plain.turn()
        take_turns([probed, plain], WARM_UP_SECONDS, chance)
        probed.turn("measure")
        cpu, started = probed.probe_cpu_seconds(), time.monotonic()
        with_probe, without = take_turns([probed, plain], seconds, chance)
        return {
            "step": without,
            "slowdown": with_probe / without - 1,
            "cpu": (probed.probe_cpu_seconds() - cpu) / (time.monotonic() - started),
            "mib": resident_mib(probed.pid) - resident_mib(plain.pid),
            "pause": float(probed.communicate()[0]),
        }


def start_up_cost(pairs: int) -> tuple[float, float]:
    """The seconds and MiB that a Python without torch pays, with no bytecode cache, as on a read-only mount."""
    code = "import time; print(time.process_time(), open('/proc/self/statm').read().split()[1])"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(BUNDLE, folder)

        def start(path: str) -> list[float]:
            output = subprocess.check_output([sys.executable, "-B", "-c", code], env={"PYTHONPATH": path})
            return [float(word) for word in output.split()]

        costs = [[a - b for a, b in zip(start(folder), start(""), strict=True)] for _ in range(pairs)]
    seconds, pages = map(statistics.median, zip(*costs, strict=True))
    return seconds, pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def freeze_seconds() -> float:
    """The longest that a Python thread stands still while the stand-in's driver blocks for 12 s."""
    with tempfile.TemporaryDirectory() as folder, closing(LoneRank(StandIn(folder), "blocked_driver")) as rank:
        return rank.finding()["freeze"]


def with_interval(changes: list[float]) -> str:
    """The mean, with its 95% confidence interval."""
    if len(changes) < 4:
        return "too few pairs"
    student = 1.96 + 2.4 / (len(changes) - 1) + 3 / (len(changes) - 1) ** 2  # within 1% from four pairs on
    margin = student * statistics.stdev(changes) / math.sqrt(len(changes))
    return f"{statistics.fmean(changes):+.2%} +- {margin:.2%} ({len(changes)} pairs of runs)"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--pairs", type=int, default=8, help="of runs, for each job")
    parser.add_argument("--seconds", type=int, default=40, help="for each pair; entries are read every 40, if at all")
    parser.add_argument("--job", choices=JOBS, action="append", help="default: all")
    options = parser.parse_args()
    chance, rows = random.Random(options.seed), []
    for job in options.job or JOBS:
        pairs = [measure_pair(job, options.seconds, chance) for _ in progress(range(options.pairs), job)]
        figures = {name: [pair[name] for pair in pairs] for name in pairs[0]}
        cpu, pause, step = statistics.fmean(figures["cpu"]), max(figures["pause"]), statistics.median(figures["step"])
        memory, slowdown = statistics.median(figures["mib"]), with_interval(figures["slowdown"])
        rows.append((job, f"{cpu:.3%}", f"{pause * 1000:.1f}", f"{memory:.1f}", f"{step * 1000:.1f}", slowdown))
    show("The probe", ("job", "of a core", "longest pause, ms", "MiB", "step, ms", "step time"), rows)
    seconds, mib = start_up_cost(200)
    print(f"A Python without torch pays {seconds * 1000:.1f} ms and {mib:.2f} MiB.")
    print("Freeze on a blocked driver:", StandIn.why_unavailable() or f"{freeze_seconds():.2f} s")


if __name__ == "__main__":
    main()
