"""Accuracy of the shipped rules on simulated incidents. Exits 1 on a wrong name or a wrong number of pages."""

import sys
from statistics import median

from benchmarks.common import arguments, progress, show
from lab.simulation.incidents import FAULTS, SINGLE_FAULTS
from lab.simulation.replay import replay

BATCH = 32


def row(title, outcomes):
    delays = [outcome.paged_at - outcome.incident.at for outcome in outcomes if outcome.pages]
    exact = sum(outcome.exact for outcome in outcomes)
    counts = (
        len(outcomes),
        f"{exact} ({exact / max(len(outcomes), 1):.1%})",
        sum(bool(outcome.on_page) and not outcome.exact for outcome in outcomes),
        sum(not outcome.on_page for outcome in outcomes),
        sum(bool(outcome.innocents) for outcome in outcomes),
        sum(outcome.pages for outcome in outcomes),
        f"{median(delays):.0f}, {max(delays):.0f}" if delays else "",
    )
    return title, *counts


def main():
    parser = arguments(__doc__)
    parser.add_argument("--count", type=int, default=640, help="stories to run; one in eight is harmless")
    options = parser.parse_args()
    seeds = range(options.seed * options.count, (options.seed + 1) * options.count)
    outcomes = []
    for first in progress(range(0, len(seeds), BATCH), "Simulating"):
        for outcome in replay(seeds[first : first + BATCH]):
            outcome.incident.scrapes.clear()
            outcomes.append(outcome)

    rows = [row(fault, [o for o in outcomes if o.incident.fault == fault]) for fault in dict.fromkeys(FAULTS)]
    singles = [outcome for outcome in outcomes if outcome.incident.fault in SINGLE_FAULTS]
    rows.append(row("single hangs and kills", singles))
    for left_out in (["missing_node"], ["missing_node", "exporter_restart"]):
        kept = [outcome for outcome in singles if outcome.incident.disturbances.isdisjoint(left_out)]
        rows.append(row(f"  without {', '.join(left_out)}", kept))
    columns = ("Fault", "Runs", "Exact", "Some", "None", "Innocent", "Pages", "Page after s (median, max)")
    show("Simulated incidents", columns, rows)

    faults = {
        "An innocent rank was named": [o for o in outcomes if o.innocents],
        "A node's own verdict named an innocent rank": [o for o in outcomes if o.innocents_on_nodes],
        "The rules named a rank that judge did not": [o for o in outcomes if not o.agrees_with_judge],
        "The number of pages was wrong": [o for o in outcomes if o.pages != o.pages_due],
    }
    for what, found in faults.items():
        print(f"{what}: {' '.join(outcome.incident.name for outcome in found) or 'never'}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
