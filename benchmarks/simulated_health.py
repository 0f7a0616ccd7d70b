"""Simulated healthy jobs, through the real state and exposition code and the shipped rules.

Exits 1 on any page, or warning of a straggler.
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import arguments, show
from lab.simulation.healthy import pages_in_an_hour_each

BATCH = 50


def main():
    parser = arguments(__doc__)
    parser.add_argument("--hours", type=int, default=5000, help="each is one job's")
    options = parser.parse_args()
    seeds = range(options.seed * options.hours, (options.seed + 1) * options.hours)
    batches = [seeds[first : first + BATCH] for first in range(0, len(seeds), BATCH)]
    jobs, waited, seen = [], 0, Counter()
    with ProcessPoolExecutor() as pool:
        for batch, (paged, waiting, events) in zip(batches, pool.map(pages_in_an_hour_each, batches), strict=True):
            jobs, waited, seen = jobs + paged, waited + waiting, seen + events
            # The run is long, so one that is cut short should still have told something.
            print(f"{len(jobs)} of {batch.stop - seeds.start} job-hours paged or had a straggler", flush=True)
    show("What the jobs went through", ("event", "times"), sorted(seen.items()))
    print(f"The rules saw ranks waiting in {waited} of them.", *jobs)
    return int(bool(jobs))


if __name__ == "__main__":
    sys.exit(main())
