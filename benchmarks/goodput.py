"""Whether `goodput` is right: on real jobs with the shipped timings, and over a simulated week of many jobs.

In the week, each job lives one seeded life again and again. Each life goes through the real probe's account, the daemon
and the rules once, and what the rules recorded is then written into Prometheus for the whole week.
"""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import arguments, progress, show
from lab.backfill import backfill
from lab.goodput import PhasedJob, rows_of
from lab.platforms import Gloo, StandIn
from lab.prometheus import Prometheus
from lab.simulation.lives import TURN, random_life, recorded
from nccl_exporter.goodput.phases import GPU_SECONDS, HEARTBEAT, Phase

WEEK, LIFE = 7 * 86400, 3 * 3600
MOST_ERROR, MOST_SECONDS = 0.02, 5.0
REAL_JOBS = {
    "gloo": (Gloo, (), {}),
    "gloo, no optimizer": (Gloo, ("--no-optimizer",), {}),
    "stand-in": (StandIn, (), {}),
    "gloo, restarts": (Gloo, (), {"disturbed": True}),
    "stand-in, restarts": (StandIn, (), {"disturbed": True}),
    "no probe": (Gloo, (), {"probe": False, "forks": False}),
}


def real_jobs(folder):
    def run(name):
        platform, flags, options = REAL_JOBS[name]
        with PhasedJob(folder / name.replace(" ", ""), platform, *flags, seconds=40, **options) as job:
            return job.run()

    with ThreadPoolExecutor(len(REAL_JOBS)) as pool:
        outcomes = dict(zip(REAL_JOBS, pool.map(run, REAL_JOBS), strict=True))
    rows = [
        (phase, *(f"{each.said[phase]:.0f} / {each.truth[phase]:.0f}" for each in outcomes.values())) for phase in Phase
    ]
    rows.append(("error of the sum", *(f"{each.error_of_sum:.1%}" for each in outcomes.values())))
    show("Seconds of each rank: counted / true", ("Phase", *outcomes), rows)
    return all(
        each.error_of_sum <= MOST_ERROR and (name == "no probe" or not each.misses()) for name, each in outcomes.items()
    )


def week_of(pasts, jobs, began):
    """Jobs begin their lives at different times, so a life's end wraps round to the start of the week."""
    yield HEARTBEAT, {}, [(at, at) for at in range(began, began + WEEK, TURN)]
    for number in progress(range(jobs), "Writing the week"):
        job = {"training_namespace": f"team-{number % 20}", "training_job": f"job-{number}"}
        for (name, labels), samples in pasts[number % len(pasts)].items():
            shifted = sorted(((at + number * 7 * TURN) % LIFE, value) for at, value in samples)
            again = ((start + at, value) for start in range(began, began + WEEK, LIFE) for at, value in shifted)
            yield name, job | dict(labels), again


def simulated_week(folder, seed, jobs, kinds):
    lives = [random_life(1000 * seed + each, LIFE - 120) for each in progress(range(kinds), "Living")]
    pasts = [recorded(life) for life in progress(lives, "Evaluating the rules")]
    samples = sum(len(each) for number in range(jobs) for each in pasts[number % kinds].values()) * WEEK // LIFE
    storage = backfill(folder / "week", week_of(pasts, jobs, int(time.time()) - WEEK), block_hours=24 * 9)
    with Prometheus(rules=(), storage=storage) as prometheus:
        times = []
        for _ in range(3):
            began = time.monotonic()
            rows = rows_of(prometheus.url, "--by=job", "--since=8d")
            times.append(time.monotonic() - began)
    said, truth = Counter(), defaultdict(float)
    for row in rows:
        said.update(row["gpu_hours"])
    for number in range(jobs):
        for phase, seconds in lives[number % kinds].truth.items():
            truth[phase] += 4 * seconds * WEEK / LIFE / 3600
    said["all"], truth["all"] = said.total(), sum(truth.values())
    errors = {phase: said[phase] / truth[phase] - 1 if truth[phase] else said[phase] / truth["all"] for phase in said}
    table = [(phase, f"{said[phase]:,.0f}", f"{truth[phase]:,.0f}", f"{errors[phase]:+.2%}") for phase in said]
    show(f"A week of {len(rows):,} jobs, in GPU-hours", ("Phase", "Counted", "True", "Error"), table)
    print(f"{samples:,} samples of {GPU_SECONDS} and events. The command took", *(f"{each:.1f} s" for each in times))
    return max(map(abs, errors.values())) <= MOST_ERROR and max(times) < MOST_SECONDS


def main():
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=("real", "week"))
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--lives", type=int, default=25, help="how many different ones")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        is_right = options.only == "week" or real_jobs(Path(scratch))
        is_right &= options.only == "real" or simulated_week(Path(scratch), options.seed, options.jobs, options.lives)
    if not is_right:
        sys.exit("A target was missed")


if __name__ == "__main__":
    main()
