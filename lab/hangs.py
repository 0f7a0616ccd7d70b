"""Every kind of hang, and the healthy jobs that look like one: on two nodes of the stand-in, through to the page."""

import random
import time
from contextlib import suppress
from typing import NamedTuple

from lab import stand_in
from lab.fake_ports import UNUSED, USED
from lab.multinode import EIGHT_RANKS, SHIPPED, TWO_NODES, Drill
from lab.platforms import StandIn, on_nccl2, torch_version
from lab.scenarios import TIMED
from lab.servers import wait_until

SURE, UNSURE = 60, 150
SHORT_TIMEOUT = 180
# The page is due at half the timeout. It waits for the rules' next turn, and then for Alertmanager.
HALF_THE_TIMEOUT = SHORT_TIMEOUT // 2 + 20
ANY_LAYOUT = ("ddp", "fsdp", "mesh", "batched_pipeline", "tp_dp")
_SHORT = f"--timeout={SHORT_TIMEOUT}"
_NAMED_RANKS = "group by (rank) (count_over_time(nccl_rank:suspect:info[1h]))"
_NAMED_NODES = "group by (node) (count_over_time(nccl_node:suspect:info[1h]))"


def _port_goes_down(drill, rank):
    drill.ports[drill.node_of_rank[rank]].go_down(USED)


def _port_counts_errors(drill, rank):
    drill.ports[drill.node_of_rank[rank]].count(USED, "counters/local_link_integrity_errors")


def _unused_port_flaps(drill, rank):
    drill.ports[drill.node_of_rank[rank]].go_down(UNUSED)
    drill.ports[drill.node_of_rank[rank]].count(USED, "hw_counters/local_ack_timeout_err")


def _every_port_goes_down(drill, _):
    for ports in drill.ports.values():
        ports.go_down(USED)


def _xid(drill, rank):
    drill.platform.nvml_of_gpu[rank].raise_xid(rank, 119)


def _reset_is_called_for(drill, rank):
    drill.platform.nvml_of_gpu[rank].set(rank, recovery_action=1)


class Hang(NamedTuple):
    row: str  # of the table in docs/who-is-named.md
    fault: str | None  # of lab/training/train.py; None where the flags cause it
    says: tuple[str, ...] = ()  # in the page's text
    names: str = "rank"  # or "node", or "nobody"
    within: float | None = SURE  # None where no page is due
    layouts: tuple[str, ...] = ANY_LAYOUT
    flags: str = ""  # {rank} is the culprit
    env: dict = {}  # noqa: RUF012 - never changed
    hardware: object = None  # what befalls the culprit's node at the same moment
    ranks: int = 1  # that have the fault
    lasts: float = 3600
    nodes: dict = TWO_NODES
    culprits: tuple[int, ...] = ()  # those that it may befall, if not every rank


_LATE = "--slow-starter={rank} --%s-delay=%d"
_TWO_SIDES = ("made a different call", "called all_reduce (1 Float) at train.py:")
HANGS = {
    "sleep": Hang("halted host", "sleep", ("stuck at train.py:",)),
    "lock": Hang("halted host", "lock", ("stuck at train.py:",)),
    "sigstop": Hang("halted host", "sigstop", ("unresponsive",)),
    "checkpoint": Hang("halted host", "checkpoint", ("busy",), within=HALF_THE_TIMEOUT, flags=_SHORT),
    "idle-driver": Hang("halted host", "idle_driver", ("in idle_driver", "cannot be told"), layouts=("plain", "ddp")),
    "late-group": Hang("invisible wait", "sleep", ("stuck",), within=UNSURE, layouts=("late_group",)),
    "direct-nccl": Hang("invisible wait", "sleep", ("not recorded",), within=UNSURE, layouts=("direct",)),
    "odd-op": Hang("odd call", "odd_op", (*_TWO_SIDES, "broadcast (1 Float) at train.py:", "in odd_op")),
    "odd-size": Hang("odd call", "odd_size", (*_TWO_SIDES, "(7 Float)", "in odd_size")),
    "odd-type": Hang("odd call", "odd_type", (*_TWO_SIDES, "(1 BFloat16)", "in odd_type")),
    "odd-ahead": Hang("odd call", "odd_size", (*_TWO_SIDES, "in odd_size"), layouts=("plain",), flags="--sync=never"),
    "batch-more": Hang("odd call", "batch_more", _TWO_SIDES, layouts=("ddp", "fsdp")),
    "batch-less": Hang("odd call", "batch_less", _TWO_SIDES, layouts=("ddp", "fsdp")),
    "tie": Hang("tie or cycle", "odd_size", ("(7 Float)", "(1 Float)"), "nobody", ranks=2),
    "cycle": Hang("tie or cycle", "odd_order", ("cycle", "in odd_order"), "nobody", layouts=("mesh", "tp_dp")),
    "gpu-hang": Hang("GPU never started", "hang", ("has a GPU that never reached",), env=TIMED),
    "long-evaluation": Hang("GPU at work", "evaluate", ("GPU is at work",), within=HALF_THE_TIMEOUT, flags=_SHORT),
    "gpu-hang-early": Hang(
        "GPU at work", "hang", ("GPU is at work",), "rank", HALF_THE_TIMEOUT, ("plain",), f"{_SHORT} --sync=early"
    ),
    "driver": Hang("left behind", "driver", ("is left behind",), layouts=("plain", "ddp", "mesh")),
    "port-down": Hang("hardware", "network", ("mlx5_0 port 1 went down",), "node", hardware=_port_goes_down),
    "port-errors": Hang("hardware", "network", ("local_link_integrity",), "node", hardware=_port_counts_errors),
    "xid": Hang("hardware", "hang", ("reported Xid 119",), hardware=_xid),
    "reset": Hang("hardware", "hang", ("called for a reset",), hardware=_reset_is_called_for),
    "first": Hang("start-up", None, ("in main",), within=HALF_THE_TIMEOUT, flags=f"{_SHORT} {_LATE % ('start', 3600)}"),
    "rendezvous": Hang(
        "start-up", None, ("in main",), within=HALF_THE_TIMEOUT, flags=f"{_SHORT} {_LATE % ('join', 3600)}"
    ),
    "network": Hang("anything else", "network", ("Timing is off",), "nobody", UNSURE, hardware=_unused_port_flaps),
    "switch": Hang("anything else", "network", ("on 2 nodes",), "nobody", UNSURE, hardware=_every_port_goes_down),
    "gpu-hang-untimed": Hang("anything else", "hang", ("Timing is off",), "nobody", UNSURE),
}
_FEEDER = {"layouts": ("served",), "culprits": (0,)}
_MEGATRON = {"layouts": ("megatron",), "nodes": EIGHT_RANKS}
HANGS |= {
    "dead-socket": Hang("awaits input", "rollout", ("in rollout", "without input"), within=UNSURE, **_FEEDER),
    "server-lock": Hang("halted host", "lock", ("stuck at train.py:",), flags="--timeout=86400", **_FEEDER),
    "poller": Hang("halted host", "sleep_and_poll", ("in sleep",), ranks=2, layouts=("plain", "ddp")),
    "own-thread": Hang("halted host", "own_thread", ("in write_checkpoint (in a thread",)),
    "all-spin": Hang("all spin", "network", ("not recorded",), "nobody", HALF_THE_TIMEOUT + 15, ("direct",), _SHORT),
    "megatron-sleep": Hang("halted host", "sleep", ("stuck at train.py:",), **_MEGATRON),
    "megatron-skip": Hang(
        "tie or cycle",
        "skip",
        ("On node-b, rank", "TENSOR_MODEL_PARALLEL_GROUP"),
        "nobody",
        culprits=(4, 5, 6, 7),
        **_MEGATRON,
    ),
    "megatron-skip-early": Hang(
        "anything else", "skip", ("across nodes",), "nobody", UNSURE, culprits=(0, 1, 2, 3), **_MEGATRON
    ),
}
HANGS["mixed-group"] = HANGS["sleep"]._replace(flags="--backend=cpu:gloo,cuda:nccl")
if on_nccl2():
    _CANNOT_TELL = Hang("anything else", "hang", ("does not tell a hung GPU",), "nobody", UNSURE)
    HANGS |= {
        "late-group": HANGS["late-group"]._replace(row="halted host", within=SURE),
        "lazy": HANGS["sleep"]._replace(flags="--backend=nccl-lazy"),
        "gpu-hang": _CANNOT_TELL._replace(env=TIMED),
        "gpu-hang-untimed": _CANNOT_TELL,
        "network": HANGS["network"]._replace(says=_CANNOT_TELL.says),
    }
elif torch_version() == (2, 14):
    # This release has nccl2 too, and no recorder for it.
    HANGS["no-recorder"] = Hang(
        "invisible wait", "sleep", ("stuck",), "rank", UNSURE, ("plain", "ddp"), env={"TORCH_DIST_USE_NCCL2": "1"}
    )
LOOK_ALIKES = {
    "uneven-all-to-all": Hang("healthy", "network", (), "nobody", None, ("experts",), lasts=70),
    "evaluation": Hang("healthy", "evaluate", within=None, lasts=160),
    "slow-first": Hang("healthy", None, within=None, flags=_LATE % ("start", 160), lasts=160),
    "idle-server": Hang("healthy", "idle", (), "nobody", None, flags="--timeout=86400", lasts=180, **_FEEDER),
    "rollouts": Hang("healthy", "rollout", (), "nobody", None, lasts=100, **_FEEDER),
    "debugger": Hang("healthy", "debugger", (), "nobody", None, lasts=160),
    "unused-port": Hang("healthy", "network", (), "nobody", None, hardware=_unused_port_flaps, lasts=70),
}


class Outcome(NamedTuple):
    hang: Hang
    layout: str
    rank: int
    seconds: float | None  # to the page
    annotations: dict
    fault: str | None
    is_exact: bool  # the page has what it should, or rightly does not come
    innocents: set  # ranks and nodes that were named at any time

    @property
    def is_in_time(self):
        return self.seconds is not None and self.seconds <= (self.hang.within or 0)

    @property
    def missing_words(self):
        return [words for words in self.hang.says if words not in self.annotations.get("description", "")]


def run(hang, folder, seed, timings=SHIPPED, forks=False, disturbed=False):
    """If `disturbed`, the nodes' clocks are up to 30 s apart, and some jobs have been restarted with fewer ranks."""
    chance, size = random.Random(seed), sum(map(len, hang.nodes.values()))
    layout, ranks = chance.choice(hang.layouts), chance.sample(hang.culprits or range(size), hang.ranks)
    script = ["--compute=0.1", *hang.flags.format(rank=ranks[0]).split()]
    step = 60 if layout == "late_group" else 0
    options = {"platform": StandIn, "nodes": hang.nodes, "env": hang.env, "starts": bool(hang.fault), "forks": forks}
    if disturbed:
        options["clock_errors"] = {node: chance.uniform(-15, 15) for node in hang.nodes}
        options["shrinks"] = size < stand_in.GPUS and chance.random() < 0.3
    with Drill(folder, timings, layout=layout, script=[*script, f"--change-at={step}"], **options) as drill:
        began = _strike(drill, hang, ranks, step, chance)
        if hang.within is None:
            time.sleep(hang.lasts)
            (drill.platform.shared / "network").unlink(missing_ok=True)
            drill.job.wait_for_steps()
        with suppress(AssertionError):
            wait_until(lambda: drill.notifications(0, "critical"), "the page", 1.5 * (hang.within or 25))
        assert drill.prometheus.rule_errors() == {}
        return _outcome(drill, hang, layout, ranks[0], began)


def _strike(drill, hang, ranks, step, chance):
    """Returns the time at which the job began to stand still."""
    if hang.fault is None:
        wait_until(lambda: len(list(drill.job.control.glob("joining.*"))) >= 3, "the other ranks to join", 300)
        return time.time()
    time.sleep(0 if step else (10 + chance.uniform(0, 15)) / drill.timings.speed)
    if hang.hardware:
        drill.wait_for_traffic()
    step = step or (drill.job.latest_step + 3) * (len(ranks) > 1)
    drill.job.arm(hang.fault, *ranks, seconds=hang.lasts, step=step)
    began = drill.job.wait_for_fault(300)
    if hang.hardware:
        hang.hardware(drill, ranks[0])
    return began


def _outcome(drill, hang, layout, rank, began):
    ranks = {str(rank)} if hang.names == "rank" else set()
    nodes = {drill.node_of_rank[rank]} if hang.names != "nobody" else set()
    named = {
        name
        for query in (_NAMED_RANKS, _NAMED_NODES)
        for labels, _ in drill.prometheus.query(query)
        for name in labels.values()
    }
    innocents = named - ranks - (nodes if hang.hardware else set())
    pages = drill.notifications(0, "critical")
    if not pages:
        return Outcome(hang, layout, rank, None, {}, None, hang.within is None, innocents)
    text, labels = pages[0].body["commonAnnotations"], pages[0].body["commonLabels"]
    on_page = text.get("suspect_ranks", ""), text.get("suspect_nodes", "")
    is_due = hang.within is not None and labels["alertname"] == "NcclJobStalled"
    is_exact = is_due and on_page == ("".join(ranks), "".join(nodes))
    return Outcome(hang, layout, rank, pages[0].at - began, text, labels.get("fault"), is_exact, innocents)
