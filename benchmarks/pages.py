"""From a hang to its page, for each layout of a two-node job on the NCCL stand-in, with the shipped timings."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import arguments, show
from lab.multinode import PAGED_LAYOUTS, SHIPPED, TWO_NODES, Drill
from lab.platforms import StandIn


def main():
    seed = arguments(__doc__).parse_args().seed

    def row(layout):
        with (
            tempfile.TemporaryDirectory() as scratch,
            Drill(
                Path(scratch), SHIPPED, f"{seed} {layout}", platform=StandIn, layout=layout, nodes=TWO_NODES
            ) as drill,
        ):
            seconds = drill.hang()
            return layout, f"{seconds:.0f} s", drill.notifications(0)[0].body["commonAnnotations"]["description"]

    with ThreadPoolExecutor(len(PAGED_LAYOUTS)) as pool:
        show("One page for each hang", ("Layout", "Paged after", "Text"), list(pool.map(row, PAGED_LAYOUTS)))


if __name__ == "__main__":
    main()
