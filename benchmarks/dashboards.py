"""Time and size of every dashboard query, on one very large simulated job in a real Prometheus."""

import sys
import time

from benchmarks.common import arguments, pause, progress, show
from benchmarks.rules import large_job, stall
from lab.dashboards import Visit, load_dashboards
from lab.simulation.job import NAMESPACE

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
            for _ in progress(range(TRIES), f"Asking {uid}")
        ]
        for same in zip(*tries, strict=True):
            answers[uid, same[0].what] = sorted(same, key=lambda answer: answer.seconds)[TRIES // 2]
    return answers


def main():
    parser = arguments(__doc__)
    parser.add_argument("--ranks", type=int, default=16_384, help="a multiple of 64")
    parser.add_argument("--seconds", type=int, default=120, help="how long the job is healthy before it stalls")
    options = parser.parse_args()
    with large_job(options.ranks, seed=options.seed) as (fleet, prometheus):
        start = time.time()
        pause(options.seconds, "Gathering history")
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
    title = f"{options.ranks} ranks; {len(answers)} queries, {empty} empty; at most {largest} series"
    rows = [(*query, f"{answer.seconds:.2f}", len(answer.series)) for query, answer in slowest[:15]]
    show(title, ("Dashboard", "Slowest queries", "Seconds", "Series"), rows)
    if slowest[0][1].seconds > MOST_SECONDS or largest > MOST_SERIES:
        sys.exit(f"Over the limit of {MOST_SECONDS} s or {MOST_SERIES} series")


if __name__ == "__main__":
    main()
