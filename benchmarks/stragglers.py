"""A late host and a slow GPU on the NCCL stand-in, beside healthy jobs, under the shipped rules and timings."""

import tempfile
from pathlib import Path

from benchmarks.common import arguments, show
from lab import stragglers

NAMES = ("healthy", "healthy-timed", "ahead-but-one", "lag", "slow", "slow-timed")


def milliseconds(seconds):
    return "" if seconds is None else f"{seconds * 1e3:.1f} ms"


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=int, default=540, help="the alert waits 5 minutes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        findings = stragglers.run(Path(scratch), NAMES, seconds=options.seconds)
    rows = [
        (
            name,
            " ".join(f"{share:.2f}" for _, share in sorted(found.shares.items())),
            " ".join(map(str, sorted(found.alerted))) or "nobody",
            milliseconds(found.latency),
            milliseconds(found.recorded_latency),
        )
        for name, found in findings.items()
    ]
    show(
        "Stragglers",
        ("Scenario", "Each rank's share in communication", "Alert", "Mean latency", "By the recorder"),
        rows,
    )


if __name__ == "__main__":
    main()
