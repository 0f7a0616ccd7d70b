"""Accuracy of the shipped rules on simulated incidents. Exits 1 on a wrong name or a wrong number of pages."""

import sys
from concurrent.futures import ProcessPoolExecutor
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


def run_batch(seeds):
    outcomes = replay(seeds)
    for outcome in outcomes:
        outcome.incident.scrapes.clear()
    return outcomes


def main():
    parser = arguments(__doc__)
    parser.add_argument("--runs", type=int, default=40, help="of each kind")
    options = parser.parse_args()
    first = options.seed * options.runs * BATCH
    batches = [range(first + run * BATCH, first + (run + 1) * BATCH) for run in range(options.runs)]
    with ProcessPoolExecutor() as pool:
        outcomes = [
            each for batch in progress(pool.map(run_batch, batches), "Simulating", len(batches)) for each in batch
        ]

    rows = [row(fault, [o for o in outcomes if o.incident.fault == fault]) for fault in FAULTS]
    rows.append(row("single hangs and kills", [o for o in outcomes if o.incident.fault in SINGLE_FAULTS]))
    naming = [o for o in outcomes if o.incident.culprits or o.incident.broken_node]
    rows.append(row("one fault, to be named", [o for o in naming if o.incident.fault not in DOUBLE_FAULTS]))
    show("Simulated incidents", COLUMNS, rows)
    for outcome in outcomes:
        if outcome.all_in_sight and not outcome.exact and outcome.incident.fault not in DOUBLE_FAULTS:
            print(
                f"Not exact: {outcome.incident.name} {outcome.incident.fault} {sorted(outcome.incident.disturbances)}"
            )

    faults = {
        "An innocent rank or node was named": [o for o in outcomes if o.innocents],
        "A node's own verdict named an innocent rank": [o for o in outcomes if o.innocents_on_nodes],
        "The rules named a rank that judge did not": [o for o in outcomes if not o.agrees_with_judge],
        "The number of pages was wrong": [o for o in outcomes if o.pages != o.pages_due],
    }
    for what, found in faults.items():
        print(f"{what}: {' '.join(outcome.incident.name for outcome in found) or 'never'}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
