"""Random slowdowns of real two-node jobs, and what `inspect` says two minutes after each began.

Each job first runs in health, and then has its slowdowns one after another. The jobs run side by side.
"""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from threading import Semaphore
from typing import NamedTuple

from benchmarks.common import ROOT, STATUS, arguments, show
from lab import straggler_traces
from lab.platforms import TORCH_PYTHON, Gloo, StandIn
from lab.slowdowns import LAYOUTS, SlowJob, causes_of, random_slowdown
from nccl_exporter.pace import explain

HEALTHY_SECONDS, SLOW_SECONDS = 70, 120
OLD_BACKEND = ROOT / ".venv-torch-2.14.1/bin/python"


class SetUp(NamedTuple):
    platform: type
    timed: bool
    python: object


SET_UPS = {
    "gloo": SetUp(Gloo, False, TORCH_PYTHON),
    "nccl2": SetUp(StandIn, False, TORCH_PYTHON),
    "nccl2-timed": SetUp(StandIn, True, TORCH_PYTHON),
    "nccl": SetUp(StandIn, False, OLD_BACKEND),
    "nccl-timed": SetUp(StandIn, True, OLD_BACKEND),
}


def run_job(folder, name, layout, count, seed, starting):
    chance, set_up = random.Random(f"{seed} {name} {layout}"), SET_UPS[name]
    causes = chance.sample(causes_of(layout), len(causes_of(layout))) * count
    with starting:
        job = SlowJob(folder, set_up.platform, layout, timed=set_up.timed, python=set_up.python)
    with job:
        # Jobs that are starting take the cores, so the healthy time is counted from the last.
        while time.time() < starting.last + HEALTHY_SECONDS or starting.is_busy():
            time.sleep(1)
        job.began = time.time() - HEALTHY_SECONDS + 10
        healthy, outcomes = job.pace("--save", folder / "healthy.json"), []
        for number, cause in enumerate(causes[:count]):
            job.slow_down(random_slowdown(cause, layout, chance))
            time.sleep(SLOW_SECONDS)
            outcomes.append(job.outcome("--save", folder / f"{number}.json"))
            STATUS.print(name, layout, number, *describe(outcomes[-1]), sep=" | ", soft_wrap=True, markup=False)
        return healthy, outcomes


class Starting:
    """Lets two jobs start at a time."""

    def __init__(self):
        self._turns, self._waiting, self.last = Semaphore(2), [], 0.0

    def __enter__(self):
        self._waiting.append(None)
        self._turns.acquire()

    def __exit__(self, *_):
        self.last = time.time()
        self._waiting.pop()
        self._turns.release()

    def is_busy(self):
        return bool(self._waiting)


def describe(outcome):
    wanted, said = outcome.slowdown, outcome.said
    checks = {"cause": outcome.has_cause, "place": outcome.has_place, "size": outcome.has_size}
    wrong = [name for name, is_right in (checks | {"INNOCENT": not outcome.innocents}).items() if not is_right]
    return (
        f"{wanted.cause} {wanted.how} {list(wanted.ranks)} x{outcome.measured:.2f}",
        f"{said['cause']} {said['ranks']} {said['activity']} {said['frame']} x{said['slowdown']:.2f}",
        " ".join(wrong),
    )


def drills(options, folder):
    jobs, results = list(product(options.layout or LAYOUTS, options.set_up or SET_UPS)), {}
    for first in range(0, len(jobs), options.side_by_side):
        batch, starting = jobs[first : first + options.side_by_side], Starting()
        with ThreadPoolExecutor(len(batch)) as pool:
            runs = {
                (name, layout): pool.submit(
                    run_job, folder / f"{name}-{layout}", name, layout, options.each, options.seed, starting
                )
                for layout, name in batch
            }
        results |= {job: run.result() for job, run in runs.items()}
    cases = [(*job, outcome) for job, (_, outcomes) in results.items() for outcome in outcomes]
    misses = [(name, layout, *describe(outcome)) for name, layout, outcome in cases if describe(outcome)[2]]
    show("Misses", ("Set-up", "Layout", "Made", "Said", "Wrong"), misses)
    groups = {name: [outcome for *each, outcome in cases if name == each[0]] for name, _ in results}
    groups["that can be told"] = [outcome for *_, outcome in cases if outcome.can_be_told]
    groups["all"] = [outcome for *_, outcome in cases]
    rows = [
        (
            name,
            len(own),
            *(sum(getattr(each, check) for each in own) for check in ("has_cause", "has_place", "has_size")),
            sum(bool(each.innocents) for each in own),
        )
        for name, own in groups.items()
    ]
    show("Slowdowns", ("Set-up", "Cases", "Cause and ranks", "Activity or line", "Size within 10%", "Innocents"), rows)
    alarms = {job: healthy for job, (healthy, _) in results.items() if healthy["cause"] != "none"}
    print(f"Called slow while healthy: {len(alarms)} of {len(results)} jobs", alarms or "")


def replay(folder):
    import pyarrow.parquet

    rows = []
    for name, (cause, slowdown, ranks) in straggler_traces.LABELS.items():
        table = pyarrow.parquet.read_table(folder / f"trace-{name}.parquet")
        pace = explain(straggler_traces.evidence_of(table.to_pylist()))
        is_right = pace.cause == cause and ranks in (None, pace.ranks) and abs(pace.slowdown / slowdown - 1) <= 0.15
        said = f"{pace.cause} {list(pace.ranks)} x{pace.slowdown:.2f}"
        rows.append((name, f"{cause} x{slowdown}", said, "right" if is_right else "WRONG"))
    show("Real traces", ("Trace", "By its authors", "Said", ""), rows)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--each", type=int, default=4, help="slowdowns for each job; 0 runs no job")
    parser.add_argument("--side-by-side", type=int, default=10)
    parser.add_argument("--set-up", choices=SET_UPS, action="append", help="default: all")
    parser.add_argument("--layout", choices=LAYOUTS, action="append", help="default: all")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="ByteDance's trace-AR.parquet, and SE and ST")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the logs and bundles here")
    options = parser.parse_args()
    if options.traces:
        replay(options.traces)
    if options.each:
        with tempfile.TemporaryDirectory() as scratch:
            drills(options, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
