"""How long `judge` takes on a whole job's evidence, and how that grows with the job."""

import time

from benchmarks.common import arguments, show
from nccl_exporter.blame import JobEvidence, RankEvidence, Sign, judge
from nccl_exporter.events.positions import Position, Wait

PER_NODE, GROUPS = 8, 6
CULPRIT = 5


def rank_in(rank, kind):
    """It is in groups of 2, 4, ... ranks, and waits in the world."""
    positions = {f"{level}@{rank >> level}": Position(40, 40) for level in range(1, GROUPS)}
    if (rank, kind) == (CULPRIT, "a halted rank"):
        return RankEvidence(rank=rank, signs=frozenset({Sign.HALTED}), positions={**positions, "0": Position(9, 9)})
    wait = Wait(
        op="broadcast" if (rank, kind) == (CULPRIT, "an odd call") else "all_reduce", group="0", seq=10, elements=64
    )
    return RankEvidence(
        rank=rank, signs=frozenset({Sign.WAITING}), positions={**positions, "0": Position(10, 9)}, waits=(wait,)
    )


def seconds(world, kind):
    """The best of three, with the joining of the nodes' evidence."""
    nodes = [
        JobEvidence(
            ranks=tuple(rank_in(rank, kind) for rank in range(first, first + PER_NODE)),
            world_size=world,
            group_sizes={"0": world},
        )
        for first in range(0, world, PER_NODE)
    ]
    times = []
    for _ in range(3):
        began = time.process_time()
        verdict = judge(JobEvidence.join(*nodes))
        times.append(time.process_time() - began)
        assert verdict.suspects == (() if kind == "every rank waits alike" else (CULPRIT,))
    return min(times)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--ranks", type=int, default=16_384)
    ranks = parser.parse_args().ranks
    rows = []
    for kind in ("a halted rank", "an odd call", "every rank waits alike"):
        small, large = seconds(ranks, kind), seconds(10 * ranks, kind)
        rows.append((kind, f"{small:.3f} s", f"{large:.2f} s", f"{large / small:.1f}"))
    show(
        f"judge, with {GROUPS} groups to a rank", ("Stall", f"{ranks:,} ranks", f"{10 * ranks:,} ranks", "Ratio"), rows
    )


if __name__ == "__main__":
    main()
