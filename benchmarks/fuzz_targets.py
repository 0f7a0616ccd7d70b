"""What `make fuzz` feeds, what must hold of each result, and the inputs that it starts from."""

import json
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from lab import dumps, log_lines
from lab.fuzzing import answers, edits, paces
from lab.fuzzing.edits import edited
from lab.fuzzing.records import framed, fuzz_records
from lab.log_messages import MESSAGES
from lab.log_stories import STORIES
from lab.responder import delivery
from lab.simulation import pace
from lab.simulation.inspected import whole, with_ranks
from lab.simulation.job import Job
from lab.simulation.large_job import slow_job
from lab.simulation.schedule import Layout
from nccl_exporter.events import probe
from nccl_exporter.inspection.clocks import Timed, on_one_clock
from nccl_exporter.inspection.survey import jobs_of
from nccl_exporter.inspection.whole_job import WholeJob
from nccl_exporter.inspection.wire import encode_bundle, encode_node
from nccl_exporter.live.pace_watch import read_pace
from nccl_exporter.outputs import report
from nccl_exporter.outputs.gate import Gate
from nccl_exporter.outputs.inspected import as_html
from nccl_exporter.parsers.framing import Framer
from nccl_exporter.parsers.inspector import parse_inspector_line
from nccl_exporter.parsers.patterns import RULES
from nccl_exporter.parsers.probe_record import parse_record
from nccl_exporter.parsers.recorder import is_pickle, looks_like_dump, parse_dump
from nccl_exporter.parsers.scanner import LogScanner
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.responder import access, incident_updates
from nccl_exporter.responder.job_poller import Look
from nccl_exporter.responder.store import incidents
from nccl_exporter.responder.store.schema import MIGRATIONS
from nccl_exporter.responder.webhook import paged_jobs
from nccl_exporter.sources.bundles import decode_bundle
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.nodes import Unseen, decode_evidence
from nccl_exporter.sources.remote.prometheus import selector
from nccl_exporter.sources.slurm import squeue
from nccl_exporter.state.job_log import JobLog
from nccl_exporter.tokens import Token, parse_token


def in_chunks(data: bytes) -> list[bytes]:
    """The first three bytes say where to cut the rest."""
    stream = data[3:]
    return [stream[a:b] for a, b in pairwise([0, *sorted(len(stream) * byte // 256 for byte in data[:3]), len(stream)])]


def fuzz_framing(data: bytes) -> None:
    in_one, split = Framer(), Framer()
    assert b"".join(map(split.feed, in_chunks(data))) + split.finish() == in_one.feed(data[3:]) + in_one.finish()


def fuzz_patterns(data: bytes) -> None:
    for event in LogScanner(now=lambda: log_lines.NOW).feed(data + b"\n"):
        assert event.rank is None or event.rank >= 0
        assert getattr(event, "summary", "").isprintable()


def fuzz_reports(data: bytes) -> None:
    """Events may not depend on the chunks, and both reports must be fit for a terminal and for a JSON parser."""
    scanner = LogScanner(now=lambda: log_lines.NOW, count_lines=True, exact=True)
    events = [event for chunk in in_chunks(data) for event in scanner.feed(chunk)]
    scanner.peek()
    assert events + scanner.finish() == log_lines.scan(data[3:])
    analysis = analyse(log_lines.read(data, paste=True, exact=len(data) % 2 == 0), [])
    assert json.loads(report.as_json(analysis, []))["failed"] == (analysis.verdict.cause != "none")
    assert report.as_text(analysis, []).replace("\n", "").isprintable()


@cache
def _stalled() -> WholeJob:
    job = Job(Layout(1, 1, 3), per_node=2, start=1000)
    job.run(20)
    job.halt(1)
    job.nodes[0].raise_xid(1, job.now)
    job.kill(2, after=12, logged=True)
    job.run(15)
    return whole(job)


def fuzz_evidence(data: bytes) -> None:
    """From one node's answer, beside a sound one, to the reports and the responder's record."""
    first, second = _stalled().bundle.nodes
    try:
        node = decode_evidence(edited(encode_node(first), data))
    except Unseen:
        return
    for job in jobs_of(on_one_clock([Timed(node, 0, 0), Timed(second, 0, 0)]), (), 1e9):
        paces.show(job)
        decode_bundle([encode_bundle(job.bundle)])
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript("".join(MIGRATIONS))
            for change in incident_updates.changes(None, Look(1e9, job), may_open=True):
                stored = incidents.save(db, change.incident, incidents.Evidence(b"", incident_updates.named_by(job)))
                assert incidents.by_id(db, 1) == stored
                assert 0 <= stored.began <= stored.idle_until <= 1e9


def fuzz_bundle(data: bytes) -> None:
    with suppress(InputError):
        job = WholeJob(decode_bundle([edited(encode_bundle(_stalled().bundle), data)]))
        paces.show(job)
        assert "\x1b" not in as_html.one_job(job)


@cache
def _slow() -> WholeJob:
    return whole(slow_job(4, culprit=1))


def fuzz_pace(data: bytes) -> None:
    """From what one rank's probe says of its pace, beside sound ones, to the reports."""
    told = edited(bytes(pace.record_fields(is_slowed=True, is_late=True)[0]), data)
    said = read_pace(msgspec.Raw(told), 0)
    bundle = with_ranks(_slow().bundle, lambda rank: replace(rank, pace=said) if rank.rank in (0, 1) else rank)
    job = WholeJob(decode_bundle([encode_bundle(bundle)]))
    paces.show(job)
    assert "\x1b" not in as_html.one_job(job)


def fuzz_webhook(data: bytes) -> None:
    try:
        jobs = paged_jobs(data)
    except ValueError:
        return
    for job in jobs:
        assert json.loads(selector("m", name=job.name).removeprefix("m{name=").removesuffix("}")) == job.name


_SECRET = b"0123456789abcdef"


def fuzz_credentials(data: bytes) -> None:
    """The input is a token's file, and a request's headers as each server decodes them."""
    with suppress(ValueError):
        parse_token(data, "a file")
    header, tokens = data.decode("latin-1"), [Token(_SECRET, "a file")]
    request = {"HTTP_AUTHORIZATION": header, "HTTP_NCCL_EXPORTER_PROOF": header}
    assert _SECRET in data or not Gate(tokens).admits(request | {"SERVER_ADDR": "127.0.0.1", "SERVER_PORT": "1"})
    access._password(data.decode(errors="surrogateescape"))


def fuzz_squeue(data: bytes) -> None:
    with suppress(squeue.SqueueError):
        job = squeue.parse(data.decode(errors="replace"), "7")
        assert (job.account + job.user + job.partition).isprintable()


def fuzz_inspector(data: bytes) -> None:
    if event := parse_inspector_line(data):
        assert 0 <= event.seconds < float("inf")


def fuzz_recorder(data: bytes) -> None:
    looks_like_dump(data)
    if is_pickle(data):  # Those go to the standard library, in workers that may crash.
        return
    try:
        dump = parse_dump(data, "trace_rank_1")
    except ValueError:
        return
    analyse(JobLog(), [dump, dumps.dump(0, dumps.entry(1), dumps.entry(2, done=False))])


def fuzz_probe(data: bytes) -> None:
    """No mutation keeps a checksum right, so the input is also tried as the body of a sound frame."""
    for record in (data, framed(data)):
        with suppress(ValueError):
            read_pace(parse_record(record).pace, 0)


def framing_seeds() -> list[bytes]:
    text = "step 1\r\x1b[31mstep 2\n[rank1]: a longer line\n"
    return [
        b"\x20\x80\xc0" + stream
        for stream in (text.encode(), log_lines.as_cri(text, 20), log_lines.as_docker(text, 20))
    ]


def pattern_seeds() -> list[bytes]:
    lines = [line for lines in MESSAGES.values() for line in lines] + [text for text, *_ in STORIES.values()]
    return [text.encode() for text in (log_lines.STORY, *lines)] + [rule.literal for rule in RULES]


def recorder_seeds() -> list[bytes]:
    entries = dumps.entry(1), dumps.entry(2, done=False), dumps.entry(2, done=False, title="nccl:send 0->1", p2p=1)
    document = dumps.document(*entries, members={"0": [0, 1]}, status=[(2, 1)])
    return [json.dumps(document).encode()]


def probe_seeds() -> list[bytes]:
    record = probe.ProbeRecord(
        pid=7,
        start_ticks=1,
        written=9.0,
        rank=1,
        world_size=4,
        groups=(probe.Group(name="0", torch_name="0", size=4, enqueued=2, completed=1),),
        timings=(probe.Timing("all_reduce", 64, 0.1, "host_poll"),),
        pending=(probe.Pending(op="all_reduce", group="0", seq=2),),
        stack=probe.Stack(frames=(probe.Frame("train.py", "main", 3),)),
        account=probe.Account(since=1.0, until=9.0, slots={3: {"seen": 8.0}}),
        pace=msgspec.Raw(b'{"steps":3,"recent":{"seconds":30,"step":1,"quick_step":1},"history":[[1,2]]}'),
    )
    return [body := msgspec.json.encode(record), framed(body)]


class Target(NamedTuple):
    run: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]
    longest: int = 8192  # Short inputs are tried many times faster.


def _by_edits(run: Callable[[bytes], object]) -> Target:
    return Target(run, lambda: [bytes(edits.EDIT_BYTES), bytes(range(edits.LONGEST))], edits.LONGEST)


TARGETS = {
    "framing": Target(fuzz_framing, framing_seeds, 320),
    "patterns": Target(fuzz_patterns, pattern_seeds, 320),
    "reports": Target(fuzz_reports, pattern_seeds),
    "inspector": Target(
        fuzz_inspector, lambda: [log_lines.INSPECTOR.replace("coll", op).encode() for op in ("coll", "p2p")]
    ),
    "recorder": Target(fuzz_recorder, recorder_seeds),
    "probe": Target(fuzz_probe, probe_seeds),
    "evidence": Target(fuzz_evidence, lambda: [encode_node(_stalled().bundle.nodes[0]), bytes(8)]),
    "bundle": Target(fuzz_bundle, lambda: [encode_bundle(_stalled().bundle), bytes(8)]),
    "pace": _by_edits(fuzz_pace),
    "records": _by_edits(fuzz_records),
    "paced-evidence": Target(paces.fuzz_paced_evidence, paces.seeds, 1 + edits.LONGEST),
    "paced-bundle": Target(paces.fuzz_paced_bundle, paces.seeds, 1 + edits.LONGEST),
    "goodput": _by_edits(answers.fuzz_goodput),
    "discovery": _by_edits(answers.fuzz_discovery),
    "owners": _by_edits(answers.fuzz_owners),
    "credentials": Target(fuzz_credentials, lambda: [b"Bearer " + _SECRET, b"Basic dTpw"], 256),
    "squeue": Target(fuzz_squeue, lambda: [b"7|7|N/A|RUNNING|N/A|2|me|gpu|research\n"], 256),
    "webhook": Target(fuzz_webhook, lambda: [delivery("a", 'b"\\')], 1024),
}
