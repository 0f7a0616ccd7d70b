"""Time and size of every dashboard query, on one very large simulated job in a real Prometheus."""

import argparse
import sys
import time

from rich.console import Console
from rich.progress import track
from rich.table import Table

from benchmarks.rules import STATUS, large_job, stall
from tests.support.dashboards import Visit, load_dashboards
from tests.support.simulation.job import NAMESPACE

MOST_SECONDS, MOST_SERIES = 2.0, 200
POINTS = 240
TRIES = 3


def ask_everything(prometheus, start, links):
    """Each query's median answer. Graphs get all of their points, however short the history."""
    answers = {}
    for uid, board in load_dashboards().items():
        end = time.time()
        tries = [
            list(Visit(prometheus, board, start, end, step=(end - start) / POINTS, **links.get(uid, {})).everything())
            for _ in track(range(TRIES), f"Asking {uid}", console=STATUS)
        ]
        for same in zip(*tries, strict=True):
            answers[uid, same[0].what] = sorted(same, key=lambda answer: answer.seconds)[TRIES // 2]
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=16_384, help="a multiple of 64")
    parser.add_argument("--seconds", type=int, default=120, help="how long the job is healthy before it stalls")
    arguments = parser.parse_args()
    with large_job(arguments.ranks, seed=arguments.seed) as (fleet, prometheus):
        start = time.time()
        for _ in track(range(arguments.seconds), "Gathering history", console=STATUS):
            time.sleep(1)
        culprit = stall(fleet, prometheus)
        links = {
            "nccl-job": {"training_namespace": NAMESPACE, "training_job": fleet.job.name},
            "nccl-node": {"node": fleet.job.workers[culprit].node.name},
        }
        answers = ask_everything(prometheus, start, links)
    (verdict,) = answers["nccl-job", "Verdict A"].series
    assert verdict["metric"]["text"].startswith(f"Rank {culprit} "), verdict
    assert str(culprit) in answers["nccl-job", "variable rank"].series

    # The node picker lists every node, as it should.
    largest = max(len(answer.series) for answer in answers.values() if not answer.what.startswith("variable"))
    slowest = sorted(answers.items(), key=lambda item: -item[1].seconds)
    empty = sum(not answer.series for answer in answers.values())
    table = Table("Dashboard", "Slowest queries", "Seconds", "Series")
    table.caption = f"{arguments.ranks} ranks; {len(answers)} queries, {empty} empty; at most {largest} series"
    for (uid, what), answer in slowest[:15]:
        table.add_row(uid, what, f"{answer.seconds:.2f}", str(len(answer.series)))
    Console().print(table)
    if slowest[0][1].seconds > MOST_SECONDS or largest > MOST_SERIES:
        sys.exit(f"Over the limit of {MOST_SECONDS} s or {MOST_SERIES} series")


if __name__ == "__main__":
    main()
