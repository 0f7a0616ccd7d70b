"""A paging drill with real parts: nodes in PID namespaces, one torchrun job, Prometheus and Alertmanager."""

import os
import random
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from lab.daemon import EXPORTER, Daemon
from lab.fake_ports import USED, FakePorts
from lab.jobs import Job
from lab.platforms import Gloo
from lab.prometheus import Alertmanager, Prometheus, Webhook, example_config, faster, tuned_rules
from lab.responder import with_responder
from lab.servers import free_port, wait_until
from lab.toolchain import require, unavailable

THREE_NODES = {"node-a": [0], "node-b": [1, 2], "node-c": [3]}
TWO_NODES = {"node-a": [0, 1], "node-b": [2, 3]}
EIGHT_RANKS = {"node-a": [0, 1, 2, 3], "node-b": [4, 5, 6, 7]}
SKEWED_CLOCK = Path(__file__).with_name("skewed_clock")
PAGED_LAYOUTS = ("ddp", "fsdp", "mesh", "batched_pipeline")


class Timings(NamedTuple):
    speed: int = 1  # divides every interval of Prometheus, the rules and Alertmanager
    stall_after: int = 10
    pause: float = 20
    checkpoint: float = 100
    settings: tuple = ()


SHIPPED = Timings()
SHORTENED = Timings(10, 4, 5, 19, (("confirm_seconds", 3), ("no_suspect_seconds", 12)))


def _descendants(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    children = [int(child) for task in tasks for child in (task / "children").read_text().split()]
    return [*children, *(pid for child in children for pid in _descendants(child))]


class Node:
    """A PID namespace. Whatever runs in it sees only its own processes, and dies with it."""

    def __init__(self, name, stall_after=None, port=None):
        self.name, self.port = name, port or free_port()
        # With the threshold capped, the exporter cannot learn that the drill's pauses are normal.
        capped = (f"--stall.after={stall_after}s", f"--stall.max={stall_after}s") if stall_after else ()
        self._flags = (f"--node.name={name}", *capped)

    def __enter__(self):
        root = os.geteuid() == 0
        unshare = [require("unshare"), *([] if root else ["--map-root-user"]), "--pid", "--kill-child", "--mount-proc"]
        if error := subprocess.run([*unshare, "true"], capture_output=True, text=True, check=False).stderr:
            unavailable(f"PID namespaces are not allowed here: {error.strip()}")
        self._holder = subprocess.Popen([*unshare, "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        [init] = _descendants(self._holder.pid)
        self.procfs = f"/proc/{init}/root/proc"
        user = [] if root else ["--user", "--preserve-credentials"]
        self.prefix = (str(require("nsenter")), f"--target={init}", *user, "--pid", "--mount", f"--wd={os.getcwd()}")
        return self

    def __exit__(self, *_):
        self._holder.kill()
        self._holder.communicate()

    def exporter(self, *flags, **options):
        return Daemon(*self._flags, *flags, port=self.port, command=(*self.prefix, EXPORTER), **options)


def signal_all(process, number):
    for pid in _descendants(process.pid):
        os.kill(pid, number)


class Drill:
    def __init__(
        self,
        folder,
        timings,
        seed=0,
        *,
        platform=Gloo,
        layout="tp_dp",
        nodes=THREE_NODES,
        script=(),
        env=None,
        starts=True,
        forks=False,
        responder_url=None,
        clock_errors=None,
        shrinks=False,
    ):
        """`script` and `env` are the job's. Without `starts`, it is not expected to reach its first step.

        `clock_errors` are by node. With `shrinks`, an earlier attempt has run with one node more.
        """
        self._clock_errors, self._shrinks = clock_errors or {}, shrinks
        self._script, self._env, self._starts, self._forks = script, env, starts, forks
        self.folder, self.timings, self._responder_url = folder, timings, responder_url
        self._platform, self._layout, self._ranks = platform, layout, nodes
        self.node_of_rank = {rank: node for node, ranks in nodes.items() for rank in ranks}
        self.random = random.Random(seed)

    def __enter__(self):
        with ExitStack() as self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        enter, speed = self._stack.enter_context, self.timings.speed
        self.webhook = enter(Webhook())
        routes = example_config(self.webhook, speed)
        if self._responder_url:
            routes = with_responder(routes, self._responder_url, faster("15s", speed), repeat_interval="2s")
        alertmanager = enter(Alertmanager(routes))
        size = len(self.node_of_rank)
        first_ranks = self._ranks | ({"node-z": [size, size + 1]} if self._shrinks else {})
        self.nodes = {
            name: enter(Node(name, self.timings.stall_after, self._port_for(index)))
            for index, name in enumerate(first_ranks)
        }
        self.platform = platform = enter(self._platform(self.folder))
        self.ports = {name: enter(FakePorts(self.folder / f"sys-{name}")) for name in self.nodes}
        self._launch(first_ranks, *(("plain", ()) if self._shrinks else (self._layout, self._script)))
        self._options = {
            name: platform.daemon_options(first_ranks[name], node.procfs) for name, node in self.nodes.items()
        }
        self.daemons = {name: self._start_exporter(name) for name in self.nodes}
        self._rules = tuned_rules(self.folder, speed=speed, **dict(self.timings.settings))
        targets = [f"127.0.0.1:{node.port}" for node in self.nodes.values()]
        self.prometheus = self._start_prometheus(targets, alertmanager)
        if self._shrinks:
            self._restart_smaller()
        if not self._starts:
            return
        self.job.wait_for_steps()
        self._wait_until_healthy()
        for name, ranks in self._ranks.items():
            assert sorted(self.daemons[name].scrape().states("drill")) == ranks

    def _launch(self, ranks_of, layout, flags):
        self.launchers, port = {}, free_port()
        for index, (name, ranks) in enumerate(ranks_of.items()):
            launcher = (
                f"--nnodes={len(ranks_of)}",
                f"--node-rank={index}",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            )
            options = {"ranks": len(ranks), "prefix": self.nodes[name].prefix, "log": self.folder / f"{name}.log"}
            options |= {"forks": self._forks, "env": self._env, "platform": self.platform, "launcher": launcher}
            script = (f"--layout={layout}", "--pace=0.3", f"--first-gpu={ranks[0]}", *flags)
            self.launchers[name] = self._stack.enter_context(Job(self.folder, *script, name="drill", **options))
        self.job = self.launchers["node-a"]

    def _restart_smaller(self):
        self.job.wait_for_steps()
        self._wait(lambda: self.prometheus.query('nccl_job_ranks{node="node-z",state="running"}'), "the first attempt")
        for launcher in self.launchers.values():
            signal_all(launcher.process, signal.SIGKILL)
        for marker in self.folder.glob("joining.*"):
            marker.unlink()
        self._launch(self._ranks, self._layout, self._script)

    def _port_for(self, index):
        return free_port()

    def _start_prometheus(self, targets, alertmanager):
        intervals = {"scrape": faster("15s", self.timings.speed), "evaluation": faster("10s", self.timings.speed)}
        return self._stack.enter_context(Prometheus(targets, rules=self._rules, alertmanager=alertmanager, **intervals))

    def _start_exporter(self, name):
        options = self._options[name] | {"collectors": (*self._options[name]["collectors"], "infiniband")}
        if name in self._clock_errors:
            skew = {"PYTHONPATH": str(SKEWED_CLOCK), "CLOCK_ERROR": str(self._clock_errors[name])}
            options["env"] = options.get("env", {}) | skew
        return self._stack.enter_context(self.nodes[name].exporter(f"--path.sysfs={self.ports[name].sysfs}", **options))

    def _wait(self, condition, what):
        def context():
            return f"{what}\n{self.prometheus.query('{__name__=~`nccl_(job|rank):.+|ALERTS`}')}"

        return wait_until(condition, context, timeout=90 + 180 / self.timings.speed)

    def _wait_until_healthy(self):
        running = f'nccl_job:ranks:sum{{state="running"}} == {len(self.node_of_rank)}'
        query = f"{running} unless on () nccl_job:waiting_ranks:sum"
        self._wait(lambda: self.prometheus.query(query), "every rank to run")

    def wait_for_traffic(self):
        """A port is in use once two readings have differed."""
        query = f'count(changes(nccl_port_received_bytes_total{{device="{USED}"}}[5m]) > 0) == {len(self.nodes)}'
        self._wait(lambda: self.prometheus.query(query), "traffic on the ports")

    def _settle(self):
        """Long enough for a scrape, an evaluation and a notification that is already on its way."""
        time.sleep(40 / self.timings.speed)

    def notifications(self, since, severity=None):
        found = [notification for notification in self.webhook.at("/webhook") if notification.at >= since]
        return [each for each in found if severity in (None, each.body["commonLabels"]["severity"])]

    def hang(self):
        """Returns the seconds from the hang to the page."""
        culprit = self.random.choice(list(self.node_of_rank))
        time.sleep(self.random.uniform(0, 15 / self.timings.speed))
        began = self.job.inject("sleep", culprit)
        page, *_ = self._wait(lambda: self.notifications(began), "the page")
        assert page.body["commonLabels"]["alertname"] == "NcclJobStalled", page
        text = page.body["commonAnnotations"]
        assert (text["suspect_ranks"], text["suspect_nodes"]) == (str(culprit), self.node_of_rank[culprit]), text
        assert "stuck at train.py:" in text["description"], text
        self._settle()
        self.job.release()
        self._wait(lambda: len(self.notifications(began)) > 1, "the resolution")
        sent = [(each.body["status"], each.body["commonAnnotations"]) for each in self.notifications(began)]
        assert [(status, text["suspect_ranks"]) for status, text in sent] == [
            ("firing", str(culprit)),
            ("resolved", str(culprit)),
        ], sent
        return page.at - began

    def pause(self):
        self._harmless("sleep", self.timings.pause)

    def checkpoint(self):
        self._harmless("checkpoint", self.timings.checkpoint)

    def _harmless(self, kind, seconds):
        self._wait_until_healthy()
        began = self.job.inject(kind, self.random.choice(list(self.node_of_rank)), seconds=seconds)
        time.sleep(seconds)
        self.job.wait_for_steps()
        self._settle()
        assert self.notifications(began) == []

    def kill_exporter(self):
        """Returns the seconds until its node is called unreachable."""
        began = time.time()
        signal_all(self.daemons["node-b"].process, signal.SIGKILL)
        self._wait_for_unreachable("node-b")
        seconds = time.time() - began
        self.daemons["node-b"] = self._start_exporter("node-b")
        self._wait_until_healthy()
        assert self.notifications(began, "critical") == []
        return seconds

    def _wait_for_unreachable(self, name):
        alerts = self._wait(lambda: self.prometheus.alerts("NcclRanksUnreachable"), "an unreachable node")
        assert [alert["labels"]["node"] for alert in alerts] == [name]

    def kill_node(self):
        """Returns the seconds until the page. Nothing runs after this."""
        began = time.time()
        # A node that loses power closes no socket, so its peers wait. Stopping its ranks gives the same silence.
        signal_all(self.daemons["node-c"].process, signal.SIGKILL)
        signal_all(self.launchers["node-c"].process, signal.SIGSTOP)
        page, *_ = self._wait(lambda: self.notifications(began, "critical"), "the page")
        self._wait_for_unreachable("node-c")
        text = page.body["commonAnnotations"]
        assert (text.get("suspect_ranks", ""), page.body["commonLabels"]["fault"]) == ("", "infrastructure"), page
        assert "Unreachable: node-c." in text["description"], text

        # Now its sockets close, and the other ranks crash. They are not to blame either.
        signal_all(self.launchers["node-c"].process, signal.SIGKILL)
        self._wait(lambda: self.prometheus.query('nccl_job:ranks:sum{state="exited"} == 3'), "the job to crash")
        self._settle()
        assert self.prometheus.query(f"count_over_time(nccl_rank:suspect:info[{time.time() - began:.0f}s])") == []
        assert [each for each in self.notifications(began, "critical") if each.body["status"] == "firing"] == [page]
        assert self.prometheus.rule_errors() == {}
        return page.at - began

    def scenes(self):
        return {
            "a hung rank": self.hang,
            "a second stall": self.hang,
            "a pause": self.pause,
            "a checkpoint": self.checkpoint,
            "a killed exporter": self.kill_exporter,
            "a killed node": self.kill_node,
        }
