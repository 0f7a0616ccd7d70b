"""Healthy but awkward jobs side by side, under a real Prometheus and Alertmanager with the shipped rules and timings.

Two jobs in three have the probe. Any page is a false one.
"""

import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import arguments, pause, show
from lab.daemon import LIVE_COLLECTORS, Daemon
from lab.drills import LAYOUTS
from lab.jobs import Job
from lab.prometheus import Alertmanager, Prometheus, Webhook, example_config

# For each: the fault that acts it out, the ranks that do, and its least and most seconds.
PHASES = {
    "checkpoint": ("checkpoint", (0,), 30, 120),
    "evaluation on rank 0": ("cpu_loop", (0,), 20, 90),
    "20 s pause": ("sleep", (1,), 20, 20),
    "idle phase": ("sleep", (0, 1), 60, 180),
}
EVENTS = (*PHASES, "restart", "clean exit")


def keep_running(folder: Path, slot: int, chance: random.Random, deadline: float) -> tuple[float, Counter[str]]:
    """One job after another until the deadline. Returns the seconds that they ran, and what they went through."""
    seen: Counter[str] = Counter()
    ran = 0.0
    while time.monotonic() < deadline:
        slow, uneven = chance.random() < 0.5, chance.random() < 0.4
        seen.update({"job": 1, "slow start": slow, "uneven steps": uneven})
        flags = (
            f"--layout={chance.choice(LAYOUTS)}",
            "--pace=0.5",
            f"--start-delay={chance.uniform(60, 200) * slow}",
            f"--jitter={12 * uneven}",
        )
        started = time.monotonic()
        control = tempfile.mkdtemp(dir=folder)
        with Job(control, *flags, ranks=2, probe=slot % 3 > 0, launcher=("--max-restarts=100",)) as job:
            job.wait_for_steps(timeout=600)
            while time.monotonic() < deadline and (event := chance.choice(EVENTS)) != "clean exit":
                seen[event] += 1
                act_out(job, event, chance)
            assert job.finish() == 0, job.log
            seen["clean exit"] += 1
        ran += time.monotonic() - started
    return ran, seen


def act_out(job: Job, event: str, chance: random.Random) -> None:
    if event == "restart":
        job.inject("crash", chance.randrange(2))
        time.sleep(20)
    else:
        kind, ranks, least, most = PHASES[event]
        seconds = chance.uniform(least, most)
        job.inject(kind, *ranks, seconds=seconds)
        time.sleep(seconds)
    job.wait_for_steps(timeout=600)
    time.sleep(chance.uniform(10, 60))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--jobs", type=int, default=15, help="at once; each takes about 600 MiB")
    parser.add_argument("--minutes", type=int, default=20)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Daemon(collectors=LIVE_COLLECTORS) as daemon,
        Webhook() as webhook,
        Alertmanager(example_config(webhook)) as alertmanager,
        Prometheus(
            [f"127.0.0.1:{daemon.port}"], alertmanager=alertmanager, scrape="15s", evaluation="10s"
        ) as prometheus,
        ThreadPoolExecutor(options.jobs) as pool,
    ):
        deadline = time.monotonic() + 60 * options.minutes
        runs = [
            pool.submit(keep_running, Path(scratch), slot, random.Random(f"{options.seed}/{slot}"), deadline)
            for slot in range(options.jobs)
        ]
        pause(60 * options.minutes, "healthy jobs")
        results = [run.result() for run in runs]
        pause(60, "late alerts")
        # The daemon sees every job on the machine, and only this run's are known to be healthy.
        ours = "|".join(f"{control.name}-.*" for control in Path(scratch).iterdir())
        fired = prometheus.query(f'max_over_time(ALERTS{{alertstate="firing", training_job=~"{ours}"}}[1d])')
        pauses = prometheus.query(f'max_over_time(nccl_stall_cause_info{{training_job=~"{ours}"}}[1d])')
        assert pauses, "Prometheus saw no pause, so this run tested nothing"
        assert not prometheus.rule_errors()
    show(
        "What the jobs went through", ("event", "times"), sorted(sum((seen for _, seen in results), Counter()).items())
    )
    alerts = Counter((labels["alertname"], labels["severity"]) for labels, _ in fired)
    show("Alerts that fired", ("alert", "severity", "jobs"), [(*alert, count) for alert, count in alerts.items()])
    pages = [labels for labels, _ in fired if labels["severity"] == "critical"]
    print(f"{len(pages)} pages in {sum(ran for ran, _ in results) / 3600:.1f} job-hours", *pages, sep="\n")


if __name__ == "__main__":
    main()
