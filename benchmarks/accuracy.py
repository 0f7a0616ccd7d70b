"""Random faults in real torchrun jobs, judged with the shipped thresholds.

On NCCL, every kind of hang is followed to its page: see nccl_accuracy.py.

On gloo, two daemons watch each job: one reads the probes, and one has only /proc, the log and py-spy. A job takes at
most two faults, since a third would meet a threshold raised by the first two. A sample of faults is then run
to PyTorch's own timeout, to see whom torchrun's "Root Cause" names.
"""

import argparse
import itertools
import random
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from benchmarks import nccl_accuracy
from benchmarks.common import arguments, percentile, progress, show
from lab import drills
from lab.daemon import LIVE_COLLECTORS, Daemon
from lab.hangs import HANGS
from lab.jobs import FAULT_STATES, Job
from lab.platforms import StandIn

LAYOUTS = ("ddp", "fsdp", "tp_dp", "pipeline")
LEVELS = {"probe": LIVE_COLLECTORS, "passive": ("logs", "processes", "stacks")}
PATIENCE = 25
# Each watcher parses the whole page twice a second, so finished jobs on it would add to the times measured.
_SHORT_PAGE = "--job.retention=5s"


class Fault(NamedTuple):
    layout: str
    kind: str
    rank: int
    phase: str
    delay: float


def draw(count: int, chance: random.Random) -> list[Fault]:
    """Every kind meets every layout equally often."""
    pairs = list(itertools.product(LAYOUTS, FAULT_STATES))
    chance.shuffle(pairs)
    return [
        Fault(layout, kind, chance.randrange(4), chance.choice(("forward", "backward", "reduce")), chance.uniform(4, 8))
        for layout, kind in itertools.islice(itertools.cycle(pairs), count)
    ]


def share_jobs(faults: list[Fault]) -> list[list[Fault]]:
    """In twos of one layout, with a fault that kills coming last."""
    jobs = []
    for layout in LAYOUTS:
        left = sorted((f for f in faults if f.layout == layout), key=lambda f: FAULT_STATES[f.kind] == "exited")
        while left:
            first = left.pop(0)
            jobs.append([first, left.pop()] if left and FAULT_STATES[first.kind] != "exited" else [first])
    return jobs


def start(folder: Path, faults: Sequence[Fault], *flags: str, **options: object) -> Job:
    workers = int(any(fault.kind == "loader" for fault in faults))
    return Job(tempfile.mkdtemp(dir=folder), f"--layout={faults[0].layout}", f"--workers={workers}", *flags, **options)


def inject(job: Job, fault: Fault, gil_seconds: int) -> float:
    time.sleep(fault.delay)
    return job.inject(fault.kind, fault.rank, phase=fault.phase, seconds=gil_seconds if fault.kind == "gil" else 3600)


def run_job(folder: Path, daemons: dict[str, Daemon], faults: list[Fault]) -> list[tuple[str, Fault, drills.Outcome]]:
    results = []
    with start(folder, faults, "--pace=0.25", launcher=drills.PATIENT_LAUNCHER) as job, ThreadPoolExecutor() as pool:
        for fault in faults:
            for daemon in daemons.values():
                drills.wait_until_running(daemon, job)
            began = inject(job, fault, PATIENCE + 2)
            watches = {
                level: pool.submit(drills.observe, daemon, job, fault.kind, fault.rank, began, PATIENCE)
                for level, daemon in daemons.items()
            }
            results += [(level, fault, watch.result()) for level, watch in watches.items()]
            job.release()
    return results


def root_cause_is_right(folder: Path, fault: Fault) -> bool:
    with start(folder, [fault], "--timeout=20", probe=False) as job:
        job.wait_for_steps()
        inject(job, fault, 3600)
        job.process.wait(300)
        named = re.search(r"Root Cause.*?rank +: (\d+)", job.log, re.DOTALL)
        return named is not None and int(named[1]) == fault.rank


def score(name: str, outcomes: list[drills.Outcome]) -> list[object]:
    exact = [outcome for outcome in outcomes if outcome.suspects == outcome.ever_named == {outcome.culprit}]
    innocent = sum(bool(outcome.ever_named - {outcome.culprit}) for outcome in outcomes)
    found = sum("waiting" in outcome.states.values() for outcome in outcomes)
    seconds = (f"{percentile((outcome.seconds for outcome in exact), share):.1f}" for share in (0.5, 0.95, 1))
    return [name, len(outcomes), found, len(exact), len(outcomes) - len(exact) - innocent, innocent, *seconds]


def main() -> int:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", metavar="HANG", help="only these, of lab/hangs.py; their pages are shown")
    parser.add_argument("--hangs", type=int, default=3 * len(HANGS), help="on the NCCL stand-in")
    parser.add_argument("--each-layout", action="store_true", help="run each hang once on each of its layouts")
    parser.add_argument("--faults", type=int, default=108, help="on gloo")
    parser.add_argument("--root-causes", type=int, default=18, help="the size of the sample run to its timeout")
    parser.add_argument("--side-by-side", type=int, default=4)
    options = parser.parse_args()
    if options.faults:
        measure_on_gloo(options)
    if options.hangs and (reason := StandIn.why_unavailable()):
        sys.exit(reason)
    how = options.names, options.seed, options.side_by_side, options.each_layout
    return int(options.hangs and not nccl_accuracy.measure(options.hangs, *how))


def measure_on_gloo(options: argparse.Namespace) -> None:
    faults = draw(options.faults, random.Random(options.seed))
    with (
        tempfile.TemporaryDirectory() as scratch,
        Daemon(_SHORT_PAGE, collectors=LEVELS["probe"]) as probe,
        Daemon(_SHORT_PAGE, collectors=LEVELS["passive"]) as passive,
        ThreadPoolExecutor(options.side_by_side) as pool,
    ):
        daemons = {"probe": probe, "passive": passive}
        runs = [pool.submit(run_job, Path(scratch), daemons, pair) for pair in share_jobs(faults)]
        results = [result for run in progress(as_completed(runs), "jobs", len(runs)) for result in run.result()]
        report(results)
        kinds = itertools.zip_longest(*([f for f in faults if f.kind == kind] for kind in FAULT_STATES))
        sample = [fault for turn in kinds for fault in turn if fault][: options.root_causes]
        verdicts = pool.map(lambda fault: root_cause_is_right(Path(scratch), fault), sample)
        right = [
            fault.kind for fault, verdict in zip(progress(sample, "root causes"), verdicts, strict=True) if verdict
        ]
    print(f'torchrun\'s "Root Cause" named the culprit in {len(right)} of {len(sample)} faults: {sorted(right)}')


def report(results: list[tuple[str, Fault, drills.Outcome]]) -> None:
    rows = []
    for level in LEVELS:
        outcomes = [(fault, outcome) for seen_by, fault, outcome in results if seen_by == level]
        rows.append(score(level, [outcome for _, outcome in outcomes]))
        rows += [score(f"  {kind}", [o for f, o in outcomes if f.kind == kind]) for kind in FAULT_STATES]
    columns = ("level", "faults", "stall found", "exact", "none named", "innocent", "median s", "95% s", "slowest s")
    show("Verdicts, and seconds until every rank had its right state", columns, rows)
    for level, fault, outcome in results:
        if outcome.seconds > 15 or outcome.ever_named != {fault.rank}:
            print(f"{level}: {fault}: {outcome}")


if __name__ == "__main__":
    sys.exit(main())
