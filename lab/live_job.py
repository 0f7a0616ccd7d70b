"""A simulated job played in real time to a real Prometheus, with something for every dashboard panel to show."""

import contextlib
import queue
import re
import threading
import time

from lab.dashboards import Visit, load_dashboards
from lab.fake_nvml import FakeNvml
from lab.prometheus import Prometheus, tuned_rules
from lab.simulation.job import NAMESPACE
from lab.simulation.lives import AccountedJob
from lab.simulation.schedule import Layout
from nccl_exporter.events.base import CollectorHealth, Dropped
from nccl_exporter.events.files import LogRead, LogTotals
from nccl_exporter.events.gpus import OomKilled
from nccl_exporter.events.logs import CollectiveTimed, Progress, Timeout
from nccl_exporter.events.probe import ProbeRecord
from nccl_exporter.events.ranks import Process, Proof, RankSeen
from nccl_exporter.outputs.http import WebServer
from nccl_exporter.outputs.routes import Routes
from nccl_exporter.sources.nvml import NvmlSource

STRAGGLER, CULPRIT = 26, 21
CULPRIT_NODE, CULPRIT_GPU = f"llama-node-{CULPRIT // 8}", CULPRIT % 8


class LiveJob(contextlib.ExitStack):
    """32 ranks on 4 nodes. The culprit's node reads the fake NVML library through the real source.

    Half of the targets get the labels that a Kubernetes scrape adds, and alerts fire 100 times sooner.
    """

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._nvml_events = queue.SimpleQueue()

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._start()
            on_failure.pop_all()
        return self

    def _start(self):
        self.job = job = AccountedJob(Layout(tp=4, pp=1, dp=8), start=time.time() - 30, seed=1, gpus=True, paced=True)
        self.nvml = FakeNvml(self._folder / "nvml")
        self.node = job.workers[CULPRIT].node
        self.node.gpus, self.node.gpu_uuid = 0, self.nvml.uuid
        stop = threading.Event()
        source = NvmlSource(interval=0.5, library=self.nvml.library)
        reader = threading.Thread(target=source.run, args=(self._nvml_events.put, stop))
        reader.start()
        self.callback(reader.join)
        self.callback(stop.set)
        job.run(30)
        targets = []
        for number, node in enumerate(job.nodes):
            server = WebServer(("127.0.0.1", 0), Routes(lambda node=node: node.snapshot, clock=time.time), None)
            server.start()
            self.callback(server.close)
            added = {"node": node.name, "pod": f"exporter-{number}", "namespace": "monitoring"}
            targets.append((f"127.0.0.1:{server.port}", added if number % 2 else {}))
        rules = tuned_rules(self._folder, speed=100, confirm_seconds=2, straggler_gap_ratio=0.005)
        for path in rules:
            path.write_text(re.sub(r"interval: \w+", "interval: 1s", path.read_text()))
        self.prometheus = self.enter_context(Prometheus(targets, rules=rules, scrape="2s"))
        self.began = time.time()

    def play(self, seconds):
        end = time.time() + seconds
        while time.time() < end:
            time.sleep(max(0, self.job.now + 1 - time.time()))
            while not self._nvml_events.empty():
                self.tell(self._nvml_events.get())
            bandwidth = 370e9 if self.job.straggler is None else 125e9
            self.tell(LogTotals(files=1, read_bytes=int(self.job.now - self.began + 30) * 900, unread_bytes=0))
            self.log(
                0, CollectiveTimed(op="all_reduce", size_bytes=2**28, seconds=0.01, bus_bytes_per_second=bandwidth)
            )
            self.job.run(1)

    def play_until(self, query):
        """Returns a time at which the query has held, and no scrape has failed, for long enough to reach every rule."""
        steady = f"count(count_over_time(({query})[4s:1s]) >= 4) and min(min_over_time(up[8s])) == 1"
        for _ in range(120):
            self.play(1)
            if self.prometheus.query(steady, at := time.time() - 1):
                return at
        raise AssertionError(f"never true: {query} {self.prometheus.rule_errors()}")

    def straggle(self):
        self.job.straggler = STRAGGLER

    def hang(self):
        self.job.halt(CULPRIT)
        for gpu in range(8):
            self.nvml.set(gpu, utilization=0 if gpu == CULPRIT_GPU else 100, power_mw=118_000 + 2000 * gpu)

    def break_the_node(self):
        self.nvml.raise_xid(0, 74)
        self.nvml.set(0, nvlinks_up=16)
        self.nvml.set(1, throttle_reasons=0x40, temperature=91)
        self.tell(OomKilled(4242, "", time.time()), Dropped("logs", "unreadable"))
        # After the simulation has said that all is well, as it does at each tick.
        observe, down = self.node.observe, CollectorHealth("stacks", up=False)
        self.node.observe = lambda events, now: observe([*events, down], now)

    def add_a_job_out_of_sight(self):
        """Its log shows steps, and no node has its ranks."""
        self.tell(LogRead("/logs/elsewhere.out", (1, 2), (Progress(step=1, loss=2.0, time=self.job.now),)))

    def add_a_job_on_a_later_pytorch(self):
        """Its probe cannot read the recorder."""
        at = self.node.instant(self.job.now)
        process = Process(key="later", started=at.wall, proof=Proof.PROBE, pid=9999, env={"NCCL_EXPORTER_JOB": "later"})
        trouble = {"torch": "2.19.0", "limit": "its schema is 3.0", "trouble": "unknown_shape"}
        record = ProbeRecord(pid=9999, start_ticks=1, written=at.mono, rank=0, world_size=1, **trouble)
        self.tell(RankSeen(process=process, record=record, run_state="S", activity=None, at=at.mono))

    def time_out(self):
        """The watchdog fires, and every rank ends."""
        for worker in self.job.workers:
            if worker.rank != CULPRIT:
                timeout = Timeout(
                    rank=worker.rank, time=self.job.now, group="0", seq=7, op="ALLREDUCE", timeout_ms=600_000
                )
                self.log(worker.rank, timeout)
            self.job.kill(worker.rank, after=1.5, exit_code=-6)

    def tell(self, *events):
        for event in events:
            self.node.state.apply(event, self.node.instant(self.job.now))

    def log(self, rank, event):
        node, number = self.job.workers[rank].node, rank // 8
        path = f"/var/log/pods/{NAMESPACE}_llama-{number}_{number:08x}/main/0.log"
        node.state.apply(LogRead(path, (1, 1), (event,)), node.instant(self.job.now))

    def visit(self, uid, end=None, **chosen):
        """As the links in alerts and tables open it."""
        links = {
            "nccl-job": {"training_namespace": NAMESPACE, "training_job": "llama"},
            "nccl-goodput": {"training_job": "llama"},
            "nccl-node": {"node": CULPRIT_NODE},
        }
        board, chosen = load_dashboards()[uid], links.get(uid, {}) | chosen
        return Visit(self.prometheus, board, self.began, end or time.time(), scrape_seconds=2, **chosen)
