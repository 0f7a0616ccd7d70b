"""Healthy but awkward jobs side by side, under a real Prometheus and Alertmanager with the shipped rules and timings.

Each job has a node and a daemon of its own. Half are on the NCCL stand-in, and the others on gloo, where one in three
has no probe. With --frameworks, one job under each framework joins them. Any page is a false one.
"""

import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import arguments, pause, show
from lab.drills import LAYOUTS
from lab.frameworks import COMMANDS, FrameworkJob
from lab.jobs import Job
from lab.multinode import Node
from lab.platforms import Gloo, StandIn
from lab.prometheus import Alertmanager, Prometheus, Webhook, example_config
from lab.servers import sink

# For each: the fault that acts it out, the ranks that do, and its least and most seconds.
PHASES = {
    "checkpoint": ("checkpoint", (0,), 30, 120),
    "upload": ("upload", (0,), 30, 120),
    "evaluation on rank 0": ("evaluate", (0,), 20, 90),
    "20 s pause": ("sleep", (1,), 20, 20),
    "idle phase": ("sleep", (0, 1), 60, 180),
    "debugger": ("debugger", (0,), 60, 240),
    "rollouts": ("rollout", (0,), 30, 100),
    "idle server": ("idle", (0,), 60, 300),
}
# What each kind of job goes through, and its flags. Without the probe a job's timeout is not known, so it only trains.
_TRAINING = tuple(phase for phase in PHASES if phase not in ("rollouts", "idle server"))
JOBS = {
    "training": ((*_TRAINING, *_TRAINING, "restart", "clean exit"), ()),
    "RL": (("rollouts",) * 4 + ("checkpoint", "debugger"), ("--layout=served", "--pace=0", "--jitter=0")),
    "server": (("idle server", "traffic", "traffic"), ("--layout=served", "--pace=0", "--jitter=0", "--timeout=86400")),
}
PATIENCE = 900


class Slot:
    """A node, and one job after another on it."""

    def __init__(self, stack: ExitStack, folder: Path, number: int, kind: str, seed: int) -> None:
        self.folder, self.number, self.kind = folder / str(number), number, kind
        self.chance, self.seen, self.seconds = random.Random(f"{seed}/{number}"), Counter(), 0.0
        self.held_up: list[tuple[float, float, int]] = []  # from, until, and by which rank
        self.node = stack.enter_context(Node(f"node-{number}"))
        self.folder.mkdir()
        self.platform = stack.enter_context((StandIn if kind == "stand-in" else Gloo)(self.folder))
        stack.enter_context(self.node.exporter(**self.platform.daemon_options([0, 1], self.node.procfs)))

    def run(self, deadline: float, store: int, frameworks: Path | None) -> None:
        time.sleep(3 * self.number)  # Importing torch is most of the work.
        while time.monotonic() < deadline:
            control, started = Path(tempfile.mkdtemp(dir=self.folder)), time.monotonic()
            try:
                if self.kind in COMMANDS:
                    self._under_a_framework(control, deadline, store, frameworks)
                else:
                    self._plain(control, deadline, store)
            finally:
                self.seconds += time.monotonic() - started
            self.seen["job"] += 1

    def _under_a_framework(self, control: Path, deadline: float, store: int, programs: Path) -> None:
        """It evaluates and saves every 20 steps by itself."""
        with FrameworkJob(self.kind, control, probe=True, programs=programs, prefix=self.node.prefix) as job:
            job.wait_for("saved", PATIENCE)
            while time.monotonic() < deadline:
                time.sleep(self.chance.uniform(30, 90))
                (control / "uploaded").unlink(missing_ok=True)
                (control / "port").write_text(str(store))
                (control / "port").rename(control / "upload")
                began = time.time()
                job.wait_for("uploaded", PATIENCE)
                self.held_up.append((began, time.time(), 0))
                self.seen["upload"] += 1
            assert job.finish() == 0, job.log[-3000:]

    def _plain(self, control: Path, deadline: float, store: int) -> None:
        chance, on_nccl = self.chance, self.kind == "stand-in"
        slow, uneven = chance.random() < 0.5, chance.random() < 0.4
        self.seen.update({"slow start": slow, "uneven steps": uneven})
        layout = chance.choice(("ddp", "fsdp", "tp_dp", "batched_pipeline") if on_nccl else LAYOUTS)
        flags = (
            f"--layout={layout}",
            "--pace=1",
            f"--start-delay={chance.uniform(60, 200) * slow}",
            f"--jitter={12 * uneven}",
        )
        has_probe = on_nccl or self.number % 3 > 0
        kind = ("server", "RL", "training", "training")[self.number % 4] if has_probe else "training"
        events, more_flags = JOBS[kind]
        self.seen[f"job: {kind}"] += 1
        options = {"probe": has_probe, "timing": on_nccl and chance.random() < 0.5, "forks": True}
        options |= {"platform": self.platform, "prefix": self.node.prefix, "launcher": ("--max-restarts=100",)}
        (control / "port").write_text(str(store))
        with Job(control, *flags, *more_flags, ranks=2, **options) as job:
            job.wait_for_steps(timeout=PATIENCE)
            while time.monotonic() < deadline and (event := chance.choice(events)) != "clean exit":
                self.seen[event] += 1
                self._act_out(job, event, deadline)
            assert job.finish() == 0, job.log[-3000:]

    def _act_out(self, job: Job, event: str, deadline: float) -> None:
        if event == "restart":
            job.inject("crash", self.chance.randrange(2))
            time.sleep(20)
        elif event == "traffic":
            time.sleep(max(min(480, deadline - time.monotonic()), 0))  # long enough for a warning of a straggler
        else:
            kind, ranks, least, most = PHASES[event]
            seconds = min(self.chance.uniform(least, most), max(deadline - time.monotonic(), least))
            began = job.inject(kind, *ranks, seconds=seconds)
            if len(ranks) == 1:
                self.held_up.append((began, began + seconds, *ranks))
            time.sleep(seconds)
        job.wait_for_steps(timeout=PATIENCE)
        time.sleep(self.chance.uniform(10, 90))


def straggler_warnings(prometheus: Prometheus, slots: list[Slot], minutes: int) -> list[tuple[str, ...]]:
    """Such a warning is true if its rank did keep the other waiting, in the 7 minutes that the rule has seen."""
    by_node, rows, now = {f"node-{slot.number}": slot for slot in slots}, [], time.time()
    firing = 'ALERTS{alertname="NcclRankStraggling",alertstate="firing"}'
    for labels, ((at, _), *_) in prometheus.query_range(firing, now - 60 * (minutes + 20), now, 10):
        slot = by_node[labels["node"]]
        own = [(began, ended) for began, ended, rank in slot.held_up if rank == int(labels["rank"])]
        seconds = sum(max(0, min(ended, at) - max(began, at - 420)) for began, ended in own)
        rows.append((slot.kind, labels["node"], labels["rank"], f"{seconds / 420:.0%}"))
    return rows


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--jobs", type=int, default=16, help="at once; each takes about 500 MiB")
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--frameworks", type=Path, metavar="BIN", help="such as .venv-frameworks/bin")
    options = parser.parse_args()
    frameworks = list(COMMANDS) if options.frameworks else []
    kinds = frameworks + ["stand-in"] * (options.jobs // 2)
    kinds += ["gloo"] * (options.jobs - len(kinds))
    with ExitStack() as stack:
        enter = stack.enter_context
        folder, store = Path(enter(tempfile.TemporaryDirectory())), enter(sink())
        slots = [Slot(stack, folder, number, kind, options.seed) for number, kind in enumerate(kinds)]
        webhook, targets = enter(Webhook()), [f"127.0.0.1:{slot.node.port}" for slot in slots]
        alertmanager = enter(Alertmanager(example_config(webhook)))
        prometheus = enter(Prometheus(targets, alertmanager=alertmanager, scrape="15s", evaluation="10s"))
        pool, deadline = enter(ThreadPoolExecutor(len(slots))), time.monotonic() + 60 * options.minutes
        runs = [
            pool.submit(slot.run, deadline, store, options.frameworks and options.frameworks.absolute())
            for slot in slots
        ]
        pause(60 * options.minutes, "healthy jobs")
        broken = [f"{slot.kind}: {run.exception()}" for slot, run in zip(slots, runs, strict=True) if run.exception()]
        pause(60, "late alerts")
        fired = prometheus.query('max_over_time(ALERTS{alertstate="firing"}[1d])')
        waited = prometheus.query("group by (node) (max_over_time(nccl_node:waiting_ranks:max[1d]))")
        stragglers = straggler_warnings(prometheus, slots, options.minutes)
        assert not prometheus.rule_errors()
    show(
        "What the jobs went through", ("event", "times"), sorted(sum((slot.seen for slot in slots), Counter()).items())
    )
    hours = Counter()
    for slot in slots:
        hours[slot.kind] += slot.seconds / 3600
    show("Job-hours", ("on", "hours"), [(kind, f"{each:.1f}") for kind, each in hours.items()])
    alerts = Counter((labels["alertname"], labels["severity"]) for labels, _ in fired)
    show("Alerts that fired", ("alert", "severity", "jobs"), [(*alert, count) for alert, count in alerts.items()])
    show("Warnings of a straggler", ("on", "node", "rank", "was made to hold its job up for"), stragglers)
    pages = [each for each in webhook.at("/webhook") if each.body["commonLabels"]["severity"] == "critical"]
    pages = [f"{each.at:.0f} {each.body['commonAnnotations']}" for each in pages if each.body["status"] == "firing"]
    print(f"The rules saw ranks waiting on {len(waited)} of {len(slots)} nodes.")
    print(f"{len(broken)} jobs broke.", *broken, sep="\n")
    print(f"{len(pages)} pages in {hours.total():.1f} job-hours", *pages, sep="\n")


if __name__ == "__main__":
    main()
