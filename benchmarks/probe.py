"""What the probe costs a rank: CPU, memory, step time and its longest pause.

Three runs of one job, with this probe, the previous release's and none, take turns of a few steps each. A machine's
speed drifts by far more than the probe costs, and only turns this short let all meet the same drift. The CPU time of
the probe's threads is a bound that noise cannot hide: the probe holds the GIL for no longer than that.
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
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.common import PREVIOUS_RELEASE, arguments, code_of, progress, resident_mib, show
from lab.jobs import TRAINING, LoneRank
from lab.platforms import TORCH_PYTHON, Gloo, StandIn, torch_version
from lab.probe_bundle import BUNDLE

WARM_UP_SECONDS = 10

Probes = dict[str, Path]  # the folder of each, by its name

JOBS = {"nccl": (StandIn, False), "nccl-timed": (StandIn, True), "gloo": (Gloo, False)}


class Run(subprocess.Popen[str]):
    def __init__(self, job: str, probe: Path | None, seed: int, folder: str) -> None:
        kind, timed = JOBS[job]
        platform = kind(tempfile.mkdtemp(dir=folder))
        rank = [TORCH_PYTHON, TRAINING / "busy_rank.py", platform.backend]
        env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONHASHSEED": str(seed), **platform.env}
        env = os.environ | env | {"TORCH_NCCL_ENABLE_TIMING": str(int(timed)), "PYTHONPATH": str(probe or "")}
        super().__init__(rank, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def turn(self, word: str = "") -> float:
        print(word, file=self.stdin, flush=True)
        return float(self.stdout.readline())

    def probe_cpu_seconds(self) -> float:
        tasks = Path(f"/proc/{self.pid}/task").iterdir()
        threads = [task for task in tasks if (task / "comm").read_text().startswith(("nccl_probe", "nccl_pace"))]
        assert threads, "the probe is not running"
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def take_turns(runs: list[Run], seconds: float, chance: random.Random) -> dict[Run, float]:
    """Each run's mean step time."""
    steps: dict[Run, list[float]] = {run: [] for run in runs}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for run in chance.sample(runs, len(runs)):
            steps[run].append(run.turn())
    return {run: statistics.fmean(steps[run]) for run in runs}


def measure_round(job: str, probes: Probes, seconds: int, chance: random.Random) -> dict[str, dict[str, float]]:
    """The figures of each probe, against one run without any."""
    seed = chance.randrange(1000)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        runs = [stack.enter_context(Run(job, probe, seed, folder)) for probe in (*probes.values(), None)]
        *probed, plain = runs
        for run in runs:
            run.turn()
        take_turns(runs, WARM_UP_SECONDS, chance)
        cpu, started = {run: run.probe_cpu_seconds() for run in probed}, time.monotonic()
        steps = take_turns(runs, seconds, chance)
        return {
            name: {
                "step": steps[plain],
                "slowdown": steps[run] / steps[plain] - 1,
                "cpu": (run.probe_cpu_seconds() - cpu[run]) / (time.monotonic() - started),
                "mib": resident_mib(run.pid) - resident_mib(plain.pid),
            }
            for name, run in zip(probes, probed, strict=True)
        }


def longest_pause(job: str, probe: Path, seconds: int, chance: random.Random) -> float:
    """In a run of its own, which keeps one core busy and leaves another to the probe."""
    with tempfile.TemporaryDirectory() as folder, Run(job, probe, 0, folder) as run:
        run.turn()
        take_turns([run], WARM_UP_SECONDS, chance)
        return run.turn(f"watch {seconds + 2}")


def start_up_cost(probe: Path, pairs: int) -> tuple[float, float]:
    """The seconds and MiB that a Python without torch pays, with no bytecode cache, as on a read-only mount."""
    code = "import time; print(time.process_time(), open('/proc/self/statm').read().split()[1])"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(probe / BUNDLE.name, folder)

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


def summary(pairs: list[dict[str, float]]) -> tuple[str, ...]:
    figures = {name: [pair[name] for pair in pairs] for name in pairs[0]}
    cpu, step = statistics.fmean(figures["cpu"]), statistics.median(figures["step"])
    memory = statistics.median(figures["mib"])
    return f"{cpu:.3%}", f"{memory:.1f}", f"{step * 1000:.1f}", with_interval(figures["slowdown"])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--pairs", type=int, default=8, help="of runs with and without each probe, for each job")
    parser.add_argument("--seconds", type=int, default=40, help="for each pair; entries are read every 40, if at all")
    parser.add_argument("--pause-seconds", type=int, default=40, help="for which each probe's pauses are watched")
    parser.add_argument("--job", choices=JOBS, action="append", help="default: all")
    parser.add_argument("--release", default=PREVIOUS_RELEASE, help="the commit whose probe runs beside this one")
    options = parser.parse_args()
    chance, rows = random.Random(options.seed), []
    with code_of(options.release) as released:
        probes = {"this": BUNDLE.parent, options.release: released / "nccl_probe"}
        for job in options.job or JOBS:
            rounds = [measure_round(job, probes, options.seconds, chance) for _ in progress(range(options.pairs), job)]
            for name, probe in progress(probes.items(), "pauses"):
                pause = longest_pause(job, probe, options.pause_seconds, chance)
                rows.append((job, name, f"{pause * 1000:.1f}", *summary([each[name] for each in rounds])))
        costs = {name: start_up_cost(probe, 200) for name, probe in probes.items()}
    columns = ("job", "probe", "longest pause, ms", "of a core", "MiB", "step, ms", "step time")
    show(f"The probe, in PyTorch {'.'.join(map(str, torch_version()))}", columns, rows)
    for name, (seconds, mib) in costs.items():
        print(f"{name}: a Python without torch pays {seconds * 1000:.1f} ms and {mib:.2f} MiB.")
    print("Freeze on a blocked driver:", StandIn.why_unavailable() or f"{freeze_seconds():.2f} s")


if __name__ == "__main__":
    main()
