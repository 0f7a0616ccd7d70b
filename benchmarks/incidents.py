"""Accuracy of the shipped rules on simulated incidents. Exits 1 on a wrong name or a wrong number of pages."""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

from benchmarks.common import arguments, progress, show
from lab.simulation.faults import DOUBLE_FAULTS, SINGLE_FAULTS
from lab.simulation.incidents import FAULTS
from lab.simulation.replay import replay

BATCH = len(FAULTS)
COLUMNS = ("Fault", "Runs", "Exact", "All in sight: exact", "Innocent", "Pages", "In time", "After s (median, max)")


def share(outcomes):
    exact = sum(outcome.exact for outcome in outcomes)
    return f"{exact} of {len(outcomes)} ({exact / max(len(outcomes), 1):.1%})"


def row(title, outcomes):
    delays = [outcome.paged_at - outcome.incident.at for outcome in outcomes if outcome.pages]
    return (
        title,
        len(outcomes),
        sum(outcome.exact for outcome in outcomes),
        share([outcome for outcome in outcomes if outcome.all_in_sight]),
        sum(bool(outcome.innocents) for outcome in outcomes),
        sum(outcome.pages for outcome in outcomes),
        sum(outcome.in_time for outcome in outcomes),
        f"{median(delays):.0f}, {max(delays):.0f}" if delays else "",
    )


def run_batch(seeds, new_kernel):
    outcomes = replay(seeds, new_kernel=new_kernel)
    for outcome in outcomes:
        outcome.incident.scrapes, outcome.incident.job = {}, None
    return outcomes


def main():
    parser = arguments(__doc__)
    parser.add_argument("--runs", type=int, default=40, help="of each kind")
    parser.add_argument("--new-kernel", action="store_true", help="Linux 6.15 or later, which gives every exit code")
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="only these, of lab/simulation/faults.py")
    options = parser.parse_args()
    if unknown := set(options.faults) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    first = options.seed * options.runs * BATCH
    faults = options.faults or FAULTS
    seeds = [seed for seed in range(first, first + options.runs * BATCH) if FAULTS[seed % BATCH] in faults]
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    with ProcessPoolExecutor() as pool:
        done = pool.map(partial(run_batch, new_kernel=options.new_kernel), batches)
        outcomes = [each for batch in progress(done, "Simulating", len(batches)) for each in batch]

    rows = [row(fault, [o for o in outcomes if o.incident.fault == fault]) for fault in faults]
    rows.append(row("single hangs and kills", [o for o in outcomes if o.incident.fault in SINGLE_FAULTS]))
    naming = [o for o in outcomes if o.incident.culprits or o.incident.broken_node]
    rows.append(row("one fault, to be named", [o for o in naming if o.incident.fault not in DOUBLE_FAULTS]))
    show("Simulated incidents", COLUMNS, rows)
    for outcome in outcomes:
        if outcome.all_in_sight and not outcome.exact and outcome.incident.fault not in DOUBLE_FAULTS:
            print(
                f"Not exact: {outcome.incident.name} {outcome.incident.fault} {sorted(outcome.incident.disturbances)}"
            )

    errors = {
        "An innocent rank or node was named": [o for o in outcomes if o.innocents],
        "A node's own verdict named an innocent rank": [o for o in outcomes if o.innocents_on_nodes],
        "The rules named a rank that judge did not": [o for o in outcomes if not o.agrees_with_judge],
        "The number of pages was wrong": [o for o in outcomes if o.pages != o.pages_due],
    }
    for what, found in errors.items():
        print(f"{what}: {' '.join(outcome.incident.name for outcome in found) or 'never'}")
    return int(any(errors.values()))


if __name__ == "__main__":
    sys.exit(main())
