"""Time to the page in the three-node drill, with the shipped timings. It takes about 12 minutes."""

import tempfile
from pathlib import Path

from benchmarks.common import arguments, progress
from lab.multinode import SHIPPED, Drill
from lab.shards import ShardedDrill


def main():
    parser = arguments(__doc__)
    parser.add_argument("--sharded", action="store_true", help="two nodes on two Prometheus shards, and an evaluator")
    options = parser.parse_args()
    kind = ShardedDrill if options.sharded else Drill
    with tempfile.TemporaryDirectory() as folder, kind(Path(folder), SHIPPED, options.seed) as drill:
        for name, scene in progress(drill.scenes().items(), "Drilling"):
            seconds = scene()
            print(f"{name}: {'no notification' if seconds is None else f'alert after {seconds:.0f} s'}", flush=True)
        for page in drill.notifications(0, "critical"):
            if page.body["status"] == "firing":
                print("\n{summary}\n{description}".format(**page.body["commonAnnotations"]))


if __name__ == "__main__":
    main()
