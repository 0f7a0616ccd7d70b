"""Cost of the shipped rules in a real Prometheus that scrapes one very large simulated job, healthy and stalled.

In each phase the same Prometheus also runs the rules of the previous release, on the same series.
"""

import argparse
import contextlib
import shutil
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.common import PREVIOUS_RELEASE, STATUS, arguments, code_of, progress, resident_mib, show
from lab.prometheus import DEPLOY, Prometheus
from lab.servers import wait_until
from lab.simulation.fleet import Fleet
from lab.simulation.job import Job
from lab.simulation.schedule import Layout
from rules import sharding

SHIPPED = DEPLOY / "prometheus"


@contextlib.contextmanager
def large_job(ranks=16_384, *, seed=0, groups=True, program="prometheus", evaluator=False, rules=SHIPPED):
    """A healthy job on 8-GPU nodes, once a Prometheus has scraped them all. Gives (fleet, prometheus)."""
    files = [rules / f"{name}.rules.yml" for name in (("settings", "stalls") if evaluator else "*")]
    with contextlib.ExitStack() as stack:
        with STATUS.status(f"Simulating {ranks} ranks"):
            job = Job(
                Layout(tp=8, pp=8, dp=ranks // 64),
                start=time.time() - 60,
                seed=seed,
                gpus=not evaluator,
                paced=not evaluator,
            )
            fleet = stack.enter_context(Fleet(job, groups=groups, only=sharding.PAGING_METRICS if evaluator else None))
            fleet.publish()
        timings = {"scrape": "15s", "evaluation": "10s"}
        prometheus = stack.enter_context(Prometheus(fleet.targets, rules=files, program=program, **timings))
        with STATUS.status("Waiting for every node to be scraped"):
            wait_until(lambda: _value(prometheus, "sum(up)") == len(job.nodes), "all nodes", 300, interval=5)
        yield fleet, prometheus


def stall(fleet, prometheus):
    """Hang one rank and wait for the page that names it. Returns the rank."""
    culprit = fleet.job.random.randrange(len(fleet.job.workers))
    with STATUS.status(f"Hanging rank {culprit}"):
        fleet.catch_up()
        fleet.job.halt(culprit)
        fleet.publish()
        [page] = wait_until(lambda: prometheus.alerts("NcclJobStalled"), "the page", 300, interval=5)
    assert page["annotations"]["suspect_ranks"] == str(culprit), page
    return culprit


def load(prometheus, source, folder):
    """Under the same file names, so that each group carries on with its state."""
    for path in folder.iterdir():
        path.unlink()
    shutil.copytree(source, folder, dirs_exist_ok=True)
    prometheus.process.send_signal(signal.SIGHUP)


def _value(prometheus, expression):
    return next((value for _, value in prometheus.query(expression)), None)


def measure(prometheus, phase, seconds):
    """Each group's median evaluation time as Prometheus reports it, which is wall time."""
    times, costs = {}, {}
    for _ in progress(range(0, seconds, 5), f"Measuring, {phase}"):
        time.sleep(5)
        for group in prometheus.api("rules")["groups"]:
            times.setdefault(group["name"], {})[group["lastEvaluation"]] = group["evaluationTime"]
            for rule in group["rules"]:
                costs.setdefault((group["name"], rule["name"]), []).append(rule["evaluationTime"])
    dearest = sorted(((median(seen[len(seen) // 2 :]), *rule) for rule, seen in costs.items()), reverse=True)[:14]
    show(f"The dearest rules, {phase}", ("s", "Group", "Rule"), [(f"{s:.3f}", *rule) for s, *rule in dearest])
    assert not prometheus.rule_errors()
    # The first evaluation seen happened before this phase.
    medians = {name: median(list(seen.values())[1:] or seen.values()) for name, seen in times.items()}
    return {
        **{f"{name}, s": f"{seconds:.3f}" for name, seconds in sorted(medians.items())},
        "All groups, s": f"{sum(medians.values()):.3f}",
        "Nodes up": f"{_value(prometheus, 'sum(up)'):.0f}",
        "Series scraped": f"{_value(prometheus, 'sum(scrape_samples_scraped)'):,.0f}",
        "Series of the largest node": f"{_value(prometheus, 'max(scrape_samples_scraped)'):.0f}",
        "Prometheus RSS, MiB": f"{resident_mib(prometheus.process.pid):,.0f}",
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("--ranks", type=int, default=16_384, help="a multiple of 64")
    parser.add_argument("--seconds", type=int, default=120, help="length of each phase")
    parser.add_argument("--groups", action=argparse.BooleanOptionalAction, default=True, help="per-group series")
    parser.add_argument("--program", choices=("prometheus", "prometheus-2.42"), default="prometheus")
    parser.add_argument("--evaluator", action="store_true", help="only the series and rules that paging needs")
    options = parser.parse_args()
    setup = {name: getattr(options, name) for name in ("seed", "groups", "program", "evaluator")}
    results = {}
    with tempfile.TemporaryDirectory() as scratch, code_of(PREVIOUS_RELEASE, "deploy/prometheus") as released:
        folder = shutil.copytree(released, Path(scratch, "rules"))
        with large_job(options.ranks, rules=folder, **setup) as (fleet, prometheus):

            def take(phase, source):
                load(prometheus, source, folder)
                results[phase] = measure(prometheus, phase, options.seconds)

            take(f"healthy, {PREVIOUS_RELEASE}", released)
            take("healthy", SHIPPED)
            assert not prometheus.alerts(), prometheus.alerts()[:3]
            culprit = stall(fleet, prometheus)
            take("stalled", SHIPPED)
            take(f"stalled, {PREVIOUS_RELEASE}", released)
    rows = [(name, *(found.get(name, "") for found in results.values())) for name in results["healthy"]]
    show(f"{options.ranks} ranks; the page named rank {culprit}", ("", *results), rows)


if __name__ == "__main__":
    main()
