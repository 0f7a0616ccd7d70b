"""What the daemon says of live jobs. The ranks and the clock are made up, so that every state can be reached."""

import json
from contextlib import closing

import msgspec
from msgspec.structs import replace

from lab.servers import fetch
from nccl_exporter.events.base import Dropped
from nccl_exporter.events.gpus import GpuReading, GpusRead, KernelLogOpened, OomKilled
from nccl_exporter.events.hardware import PortsRead
from nccl_exporter.events.probe import Timing
from nccl_exporter.events.schedulers import PodsSeen
from nccl_exporter.outputs.http import WebServer
from nccl_exporter.outputs.incidents import incident_line
from nccl_exporter.outputs.routes import Routes
from nccl_exporter.sources.kubernetes.objects import ApiPod, describe
from tests.contract import items
from tests.contract.command_line import call
from tests.support.kubernetes_api import api_pod, uid
from tests.support.ranks import Node

OPS = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "barrier", "reduce", "gather"),
    *("scatter", "send", "recv", "coalesced", "something_new"),
)


def training(**metadata):
    node = Node()
    node.apply(PodsSeen((describe(msgspec.convert(api_pod(1, **metadata), ApiPod))[0],)))
    ranks = node.launch(4, pod_uid=uid(1))
    node.tick(5)
    return node, ranks


def stall(fault):
    """Rank 3 has the fault, and the others wait for it."""
    node, (*others, culprit) = training()
    for rank in others:
        rank.wait()
    fault(culprit)
    node.tick(20)
    return node


def _lose_gpu(rank):
    rank.node.apply(GpusRead((GpuReading(index=0, uuid="GPU-0", pids=(rank.process.pid,)),)))
    rank.pause()
    rank.node.tick()
    rank.node.apply(GpusRead((GpuReading(index=0, uuid="GPU-0", lost=True),)))


def _cycle():
    node = Node()
    ranks = node.launch(2)
    for rank in ranks:
        rank.groups["1"] = (0, 0)
    node.tick(5)
    ranks[0].wait("0"), ranks[1].wait("1")
    node.tick(20)
    return node


def _moments():
    """The same node may come again, later in its story."""
    yield (node := stall(lambda rank: rank.pause()))
    for rank in node.ranks:
        rank.resume()
    node.tick(20)
    yield node
    yield (node := stall(lambda rank: rank.pause(working=True)))
    node.ranks.clear()  # The daemon hears no more of them.
    node.tick(120)
    yield node
    yield (node := stall(lambda rank: rank.exit()))
    for rank in list(node.ranks):
        rank.exit()
    node.tick(20)
    yield node
    yield stall(lambda rank: (rank.pause(), rank.stop()))
    yield stall(lambda rank: rank.wait(op="broadcast"))
    yield stall(lambda rank: rank.wait())
    yield stall(lambda rank: (rank.pause(), rank.node.ranks[0].receive(rank.number)))
    yield stall(_lose_gpu)
    yield _cycle()
    yield training(deletionTimestamp="2026-05-20T10:00:00Z")[0]

    node = Node()
    node.launch(1, job="passive", probe=False, backend="nccl")
    node.apply(KernelLogOpened(), OomKilled(7, "", node.now.wall), PortsRead(()), Dropped("logs", "unreadable"))
    node.tick(2)
    yield node

    node, ranks = training()
    timings = [Timing(op, 1, 0.1, "gpu_timing") for op in OPS]
    timings += [Timing("all_reduce", 2**20, 0.1, "gpu_timing")]
    timings += [Timing("all_reduce", size, 0.1, "host_poll") for size in (2**24, 2**30)]
    seen = ranks[0].report()
    node.apply(replace(seen, record=replace(seen.record, timing_batch=1, timings=tuple(timings))))
    node.tick()
    yield node


def stories(_):
    for node in _moments():
        routes = Routes(lambda node=node: node.snapshot, clock=lambda node=node: node.mono)
        with closing(WebServer(("127.0.0.1", 0), routes, None)) as server:
            server.start()
            address = f"127.0.0.1:{server.port}"
            yield from items.of_scrape(fetch(f"http://{address}/metrics"))
            yield from items.of_json("/status", json.loads(fetch(f"http://{address}/status")))
            _, printed = call("status", "--format=json", f"--web.listen-address={address}")
            yield from items.of_json("status", json.loads(printed))
        for incident in node.incidents:
            yield from items.of_json("incident", json.loads(incident_line(incident, node.snapshot.node)))


def annotations(_):
    for name, value, metric, expected in (
        ("nccl-exporter/stall-after", "7m", "nccl_stall_threshold_seconds", 420),
        ("nccl-exporter/paging", "false", "nccl_job_paging_enabled", 0),
    ):
        if training(annotations={name: value})[0].scrape().value(metric) == expected:
            yield f"pod-annotation {name}"
