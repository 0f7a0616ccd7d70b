"""Time to the page in the three-node drill, with the shipped timings. It takes about 12 minutes."""

import tempfile
from pathlib import Path

from benchmarks.common import arguments, progress
from lab.multinode import SHIPPED, Drill


def main():
    parser = arguments(__doc__)
    seed = parser.parse_args().seed
    with tempfile.TemporaryDirectory() as folder, Drill(Path(folder), SHIPPED, seed) as drill:
        for name, scene in progress(drill.scenes().items(), "Drilling"):
            seconds = scene()
            print(f"{name}: {'no notification' if seconds is None else f'alert after {seconds:.0f} s'}", flush=True)
        for page in drill.notifications(0, "critical"):
            if page.body["status"] == "firing":
                print("\n{summary}\n{description}".format(**page.body["commonAnnotations"]))


if __name__ == "__main__":
    main()
