"""Accuracy of the shipped rules on simulated incidents. Exits 1 on a wrong name or a wrong number of pages."""

import argparse
import sys
from statistics import median

from rich.console import Console
from rich.progress import track
from rich.table import Table

from tests.support.simulation.incidents import FAULTS, SINGLE_FAULTS
from tests.support.simulation.replay import replay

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
    return title, *map(str, counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=640, help="stories to run; one in eight is harmless")
    arguments = parser.parse_args()
    seeds = range(arguments.seed * arguments.count, (arguments.seed + 1) * arguments.count)
    outcomes = []
    for first in track(range(0, len(seeds), BATCH), "Simulating", console=Console(stderr=True)):
        for outcome in replay(seeds[first : first + BATCH]):
            outcome.incident.scrapes.clear()
            outcomes.append(outcome)

    table = Table("Fault", "Runs", "Exact", "Some", "None", "Innocent", "Pages", "Page after s (median, max)")
    for fault in dict.fromkeys(FAULTS):
        table.add_row(*row(fault, [outcome for outcome in outcomes if outcome.incident.fault == fault]))
    table.add_section()
    singles = [outcome for outcome in outcomes if outcome.incident.fault in SINGLE_FAULTS]
    table.add_row(*row("single hangs and kills", singles))
    for left_out in (["earlier_pause"], ["earlier_pause", "missing_node"]):
        kept = [outcome for outcome in singles if outcome.incident.disturbances.isdisjoint(left_out)]
        table.add_row(*row(f"  without {', '.join(left_out)}", kept))
    Console(width=140).print(table)

    faults = {
        "An innocent rank was named": [o for o in outcomes if o.innocents],
        "PromQL named other ranks than Python": [o for o in outcomes if not o.agrees_with_python],
        "The number of pages was wrong": [o for o in outcomes if o.pages != o.pages_due],
    }
    for what, found in faults.items():
        print(f"{what}: {' '.join(outcome.incident.name for outcome in found) or 'never'}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
