"""`inspect` on very large simulated jobs, and then 15 s after each of three faults in a real two-node job."""

import tempfile
from pathlib import Path

from benchmarks.common import STATUS, arguments, progress, run_measured, show
from lab import inspections
from lab.daemon import EXPORTER
from lab.multinode import SHIPPED
from lab.simulation.large_job import slow_job, stalled_job
from lab.simulation.served import always, response, served

SECONDS_ALLOWED, MEBIBYTES_ALLOWED = 10, 500


def measure(title, culprit, *words):
    output, seconds, peak = run_measured(EXPORTER, *words)
    is_right = f"ank {culprit} on " in output.decode()
    is_met = seconds < SECONDS_ALLOWED and peak < MEBIBYTES_ALLOWED
    size = f"{len(output) / 1e6:.2f}"
    return title, f"{seconds:.1f}", f"{peak:.0f}", size, "right" if is_right else "WRONG", "met" if is_met else "missed"


def at_scale(make, ranks, seed, folder):
    culprit, bundle = ranks // 2 + 1, folder / "bundle.json.gz"
    with STATUS.status(f"Simulating {ranks:,} ranks"):
        answers = [always(response(node.evidence())) for node in make(ranks, culprit, seed).nodes]
    with served(answers) as addresses:
        live = "inspect", "llama", "--nodes", ",".join(addresses)
        rows = [measure(f"--format {kind}", culprit, *live, f"--format={kind}") for kind in ("text", "json", "html")]
        rows.append(measure("--save", culprit, *live, "--save", bundle))
    rows.append(measure("analyze, on that bundle", culprit, "analyze", bundle))
    title = f"{make.__name__}, {len(answers):,} nodes; the bundle is {bundle.stat().st_size / 1e6:.1f} MB"
    show(title, ("Command", "Seconds", "Peak MiB", "MB printed", "Verdict", "Target"), rows)


def drills(seed):
    rows = []
    for fault in progress(inspections.FAULTS, "Drills"):
        with tempfile.TemporaryDirectory() as scratch:
            with inspections.drill_for(Path(scratch), SHIPPED, seed) as drill:
                reports = inspections.inspect(drill, fault, first_look=15).reports
            reports |= inspections.from_the_bundle(Path(scratch))
        rows.append((fault, *("right" if inspections.is_right(each, fault) else "WRONG" for each in reports.values())))
    show("The culprit and its line, 15 s after the fault", ("Fault", *reports), rows)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--ranks", type=int, default=16_384, help="a multiple of 32, or 8")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the bundle here")
    parser.add_argument("--no-drills", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for make in (slow_job, stalled_job):
            at_scale(make, options.ranks, options.seed, options.keep or Path(scratch))
    if not options.no_drills:
        drills(options.seed)


if __name__ == "__main__":
    main()
