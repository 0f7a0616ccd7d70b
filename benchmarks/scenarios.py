"""Every scenario of lab/scenarios.py, watched until PyTorch's watchdog ends the job. Exits 1 on a wrong result."""

import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import arguments, progress, show
from lab import scenarios
from lab.platforms import PLATFORMS
from nccl_exporter.text import rank_ranges


def row(name, result):
    scenario = scenarios.SCENARIOS[name]
    return (
        name,
        scenario.truth,
        "no" if result.stalled_after is None else f"{result.stalled_after:.0f} s",
        f"{rank_ranges(result.named)} at {result.named_after:.0f} s" if result.named else "nobody",
        ", ".join(f"{count} {state}" for state, count in Counter(result.states.values()).most_common()),
        " ".join(result.outcomes),
        "" if is_right(name, result) else "WRONG",
    )


def is_right(name, result):
    """No fault here ever clears."""
    return result.meets(scenarios.SCENARIOS[name]) and "recovered" not in result.outcomes


def main():
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO")
    parser.add_argument("--platform", choices=PLATFORMS, default="stand-in")
    parser.add_argument("--seconds", type=int, default=60, help="to watch after the fault; the watchdog fires at 30")
    options = parser.parse_args()
    platform = PLATFORMS[options.platform]
    if reason := platform.why_unavailable():
        return reason
    names = options.names or [name for name, scenario in scenarios.SCENARIOS.items() if scenario.runs_on(platform)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(platform.side_by_side) as pool:

        def run(name):
            folder = Path(scratch, name)
            return scenarios.run(
                scenarios.SCENARIOS[name], platform, folder, seconds=options.seconds, timeout=30, to_the_end=True
            )

        results = dict(zip(names, progress(pool.map(run, names), "scenarios", len(names)), strict=True))
    columns = ("Scenario", "Truth", "Stall", "Named", "States", "Closed as", "")
    show(f"Scenarios on {platform.name}", columns, [row(name, result) for name, result in results.items()])
    return int(not all(is_right(name, result) for name, result in results.items()))


if __name__ == "__main__":
    sys.exit(main())
