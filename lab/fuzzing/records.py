"""A job's whole life as its probes tell it, edited, through the daemon's state and ledger to all that it serves."""

import json
import math
import zlib
from functools import cache

import msgspec
from msgspec.structs import replace

from lab.fuzzing.edits import edited_tree
from lab.simulation.inspected import answers
from lab.simulation.lives import AccountedJob
from lab.simulation.node import Node
from lab.simulation.schedule import Layout
from nccl_exporter.outputs.landing import landing_page
from nccl_exporter.outputs.summary import summarise
from nccl_exporter.parsers.probe_record import BadRecord, parse_record
from nccl_probe.probe_parts.wire import SLOT_SECONDS

_TICK = 12


def framed(body):
    return b"nccl-probe 1 %d %08x\n%b" % (len(body), zlib.crc32(body), body)


class _NotingNode(Node):
    def __init__(self, *name, **options):
        super().__init__(*name, **options)
        self.observed = []

    def observe(self, events, time):
        self.observed.append((events, time))
        super().observe(events, time)


class _NotedJob(AccountedJob):
    def add_node(self):
        usual = super().add_node()
        self.nodes[-1] = node = _NotingNode(usual.name, gpus=self.per_node)
        self._pods[node] = self._pods.pop(usual)
        return node


@cache
def life():
    """What the node was told, and the records in that. The job is slow, saves, hangs, dies and starts again."""
    job = _NotedJob(Layout(1, 1, 2), per_node=2, start=700, paced=True)
    job.straggler = 1
    job.run(3 * _TICK, _TICK)
    job.activities = {1: "checkpoint"}
    job.halt(1)
    job.run(2 * _TICK, _TICK)
    for rank in (0, 1):
        job.kill(rank, after=1)
    job.run(_TICK, _TICK)
    job.launch(job.nodes, step=5)
    job.run(2 * _TICK, _TICK)
    observed = job.nodes[0].observed
    records = [event.record for events, _ in observed for event in events if getattr(event, "record", None)]
    return observed, msgspec.json.encode(records)


def _believed(fields, now):
    """As the source does, it refuses a record that is dated outside its process's life."""
    try:
        record = parse_record(framed(json.dumps(fields).encode()))
    except BadRecord:
        return None
    return record if 700 <= record.written <= now + 1 else None


def fuzz_records(data):
    """Returns the scrapes."""
    observed, document = life()
    records, node, scrapes = iter(edited_tree(document, data)), Node("node", gpus=2), []
    for turn, (events, now) in enumerate(observed):
        told = [
            replace(event, record=_believed(next(records, None), now)) if getattr(event, "record", None) else event
            for event in events
        ]
        node.observe(told, now)
        if turn in (2, 4, len(observed) - 1):
            scrapes.append(node.scrape())
            _check_scrape(scrapes[-1])
            answers([node])  # One tenant must not make the node's evidence unreadable.
            landing_page(summarise(node.snapshot))
    return scrapes


def _check_scrape(text):
    samples = [line.rpartition(" ") for line in text.split("\n") if line and not line.startswith("#")]
    assert len({series for series, _, _ in samples}) == len(samples), "a series comes twice"
    for series, _, value in samples:
        assert series.isprintable(), series
        assert math.isfinite(float(value)), series
        if "claimed_seconds" in series:
            assert 0 <= float(value) <= SLOT_SECONDS, (series, value)
