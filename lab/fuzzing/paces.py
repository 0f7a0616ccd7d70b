"""Jobs that are slow for each kind of reason, edited, through `/evidence` or a bundle to the words on their pace."""

import json
import re
from functools import cache

from msgspec.structs import replace

from lab.fuzzing.edits import edited
from lab.simulation import pace
from lab.simulation.inspected import whole, with_ranks
from lab.simulation.large_job import slow_job
from nccl_exporter.events.pace import GpuFigures
from nccl_exporter.inspection.clocks import Timed, on_one_clock
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.inspection.wire import encode_bundle, encode_node
from nccl_exporter.outputs.inspected import as_html, as_json, as_text
from nccl_exporter.sources.bundles import decode_bundle
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.nodes import Unseen, decode_evidence

_GPU = GpuFigures(megahertz=1980, celsius=65.0, throttled=("power_cap",), pcie_width=16, nvlinks_up=18)
_EVERY_RANK = range(4)
_SLOWDOWNS = (
    (pace.slowed(pace.LOAD, 0.5, [1]), {}),
    (pace.slowed(pace.AUGMENT, 0.5, [1], onset=0), {}),
    (pace.slowed(pace.AUGMENT, 0.5, _EVERY_RANK), {}),
    (pace.slowed(pace.NETWORK, 0.5, _EVERY_RANK), {}),
    (pace.slowed(pace.COLLECT, 0.8, pace.in_turn()), {}),
    (pace.slowed(pace.AUGMENT, 0.6, [2, 3], onset=0), {"stages": 2}),
    (pace.slowed(pace.ON_GPU, 0.5, [1], usual=pace.ON_GPU), {"on_gpu": True, "timed": True}),
    (pace.slowed(pace.AUGMENT, 0.5, [1]), {"on_gpu": True, "has_optimizer": False}),
)


@cache
def slow_bundles():
    return [_bundle(pace.evidence(job, 220, **options).ranks) for job, options in _SLOWDOWNS]


def _bundle(measured):
    def paced(rank):
        own = measured[rank.rank].pace
        recent = replace(own.recent, workers_busy=0.9 if rank.rank == 1 else 0.5)
        return replace(rank, pace=replace(own, recent=recent, gpu=_GPU, worker_line="data.py:3 in read"))

    return with_ranks(whole(slow_job(4, culprit=1)).bundle, paced)


@cache
def _documents(number):
    bundle = slow_bundles()[number]
    return encode_bundle(bundle), encode_node(bundle.nodes[0])


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def show(job):
    text = as_text.one_job(job)
    assert text.replace("\n", "").isprintable()
    assert not re.search(r"\b(nan|inf)\b", text), text
    assert json.loads(as_json.one_job(job), parse_constant=_refuse_constant)["status"] == job.status


def fuzz_paced_bundle(data):
    """The first byte chooses the job."""
    document, _ = _documents(sum(data[:1]) % len(_SLOWDOWNS))
    try:
        job = WholeJob(decode_bundle([edited(document, data[1:])]))
    except InputError:
        return
    show(job)
    assert "\x1b" not in as_html.one_job(job)


def fuzz_paced_evidence(data):
    number = sum(data[:1]) % len(_SLOWDOWNS)
    try:
        node = decode_evidence(edited(_documents(number)[1], data[1:]))
    except Unseen:
        return
    sound = slow_bundles()[number].nodes[1]
    nodes = on_one_clock([Timed(each, sound.time, sound.time) for each in (node, sound)])
    for job in jobs_of(nodes, (), sound.time):
        show(job)
        decode_bundle([encode_bundle(job.bundle)])


def seeds():
    return [bytes([number]) for number in range(len(_SLOWDOWNS))]
