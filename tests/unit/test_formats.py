"""What earlier releases wrote must still be read. Add to these when a format changes; never edit them."""

import json
import zlib
from pathlib import Path

import pytest
import yaml

from lab.simulation.inspected import whole
from nccl_exporter import __version__
from nccl_exporter.blame import Sign
from nccl_exporter.events.probe import Frame, Group, Pending, ProbeRecord, Stack, Timing, Work
from nccl_exporter.events.ranks import RankState
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.inspection.wire import encode_bundle
from nccl_exporter.outputs.inspected import as_text
from nccl_exporter.parsers.probe_record import parse_record
from nccl_exporter.sources.bundles import decode_bundle, read_bundle
from nccl_exporter.sources.remote.nodes import decode_evidence
from tests.support.inspected import stalled

# Each of its nodes is also an answer of /evidence, version 1.
BUNDLE_1 = Path(__file__).parents[1] / "golden/bundle-1.json"
VERSION_1 = (
    b'{"pid":71,"start_ticks":900,"torch":"2.8.0","rank":2,"world_size":4,"env":{"LOCAL_RANK":"2"},'
    b'"rendezvous":"tcp://n1:29500","ray":false,"backend":"nccl","gpu_uuid":"GPU-1","written":50.5,"limit":null,'
    b'"progress":40.0,"pauses":[3.5],"communication_seconds":7.25,"timing_batch":3,'
    b'"groups":[{"name":"3@2","torch_name":"3","size":2,"enqueued":9,"completed":8}],'
    b'"timings":[["all_reduce",64,0.25,"watchdog_poll"]],"work":{"cpu_seconds":1.5,"io_bytes":10},'
    b'"stack":{"frames":[["train.py","main",17]],"words":["wait"],"blocked":true,"interpreting":false},'
    b'"pending":[{"op":"all_reduce","timeout":600.0,"group":"3@2","seq":9,"shape":"64 bytes"},{"op":"recv","peer":1}]}'
)


def test_a_record_of_wire_version_1_is_read_whole():
    header = b"nccl-probe 1 %d %08x\n" % (len(VERSION_1), zlib.crc32(VERSION_1))
    assert parse_record(header + VERSION_1) == ProbeRecord(
        pid=71,
        start_ticks=900,
        torch="2.8.0",
        rank=2,
        world_size=4,
        env={"LOCAL_RANK": "2"},
        rendezvous="tcp://n1:29500",
        backend="nccl",
        gpu_uuid="GPU-1",
        written=50.5,
        progress=40.0,
        pauses=(3.5,),
        communication_seconds=7.25,
        timing_batch=3,
        groups=(Group(name="3@2", torch_name="3", size=2, enqueued=9, completed=8),),
        timings=(Timing("all_reduce", 64, 0.25, "watchdog_poll"),),
        work=Work(cpu_seconds=1.5, io_bytes=10),
        stack=Stack(frames=(Frame("train.py", "main", 17),), words=("wait",), blocked=True),
        pending=(
            Pending(op="all_reduce", timeout=600, group="3@2", seq=9, shape="64 bytes"),
            Pending(op="recv", peer=1),
        ),
    )


def leaves(value, path=()):
    if not value or not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, inner in items for where, leaf in leaves(inner, (*path, key)).items()}


def test_a_bundle_of_version_1_is_read_whole_and_judged():
    bundle = read_bundle(str(BUNDLE_1))
    assert leaves(json.loads(encode_bundle(bundle))).items() >= leaves(json.loads(BUNDLE_1.read_text())).items()
    assert (WholeJob(bundle).status, WholeJob(bundle).verdict.suspects) == ("stalled", (1,))


@pytest.mark.parametrize(
    "path",
    [(), ("jobs", 0), ("jobs", 0, "ranks", 0), ("jobs", 0, "stacks", 0), ("jobs", 0, "evidence"), ("jobs", 0, "evidence", "ranks", 0), ("jobs", 0, "evidence", "ranks", 0, "waits", 0)],
)  # fmt: skip
def test_evidence_is_served_with_every_key_of_version_1(path):
    pinned, served = json.loads(BUNDLE_1.read_text())["nodes"][0], json.loads(stalled().nodes[0].evidence())
    assert served["schema_version"] == 1
    for key in path:
        pinned, served = pinned[key], served[key]
    assert served.keys() >= pinned.keys()


def test_the_words_of_evidence_version_1_are_kept():
    signs = "waiting halted idle answered finished silent excused at_fault started unstarted unwatched computing spinning connecting late"
    assert set(Sign) >= set(signs.split())
    assert set(RankState) >= {"starting", "running", "waiting", "stuck", "busy", "unresponsive", "exited", "terminating", "unknown"}  # fmt: skip


@pytest.mark.parametrize(("known", "new"), [(b'"stuck"', b'"dreaming"'), (b'["halted"]', b'["halted","dreaming"]')])
def test_a_word_from_a_later_release_puts_only_its_rank_out_of_sight(known, new):
    answers = [node.evidence() for node in stalled().nodes]
    assert answers[1].count(known) == 1
    [job] = jobs_of([decode_evidence(answer.replace(known, new)) for answer in answers], (), 0)
    assert (job.status, job.verdict.suspects, job.unseen_ranks, len(job.ranks)) == ("stalled", (), [5], 7)
    assert "llama-node-1: this release does not know the state of rank 5; upgrade" in as_text.one_job(job)
    saved = WholeJob(decode_bundle([encode_bundle(whole(stalled()).bundle).replace(known, new)]))
    assert saved.unseen_ranks == [5]


def test_a_cause_from_a_later_release_is_unknown():
    answer = json.loads(stalled().nodes[0].evidence())
    answer["jobs"][0]["failure"] = {"cause": "solar_flare", "at": 30, "suspects": [2]}
    [failure] = decode_evidence(json.dumps(answer).encode()).jobs[0].evidence.failures
    assert (failure.cause, failure.suspects) == ("unknown", ())


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((Path(__file__).parents[2] / "deploy/helm/nccl-exporter/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
