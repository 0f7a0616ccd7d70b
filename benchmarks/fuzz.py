"""Fuzzes each parser with atheris, under a memory cap. A failing input is saved in the current folder."""

import argparse
import json
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["nccl_exporter"]):
    from nccl_exporter.outputs import report
    from nccl_exporter.parsers.framing import Framer
    from nccl_exporter.parsers.inspector import parse_inspector_line
    from nccl_exporter.parsers.probe_record import parse_record
    from nccl_exporter.parsers.recorder import is_pickle, looks_like_dump, parse_dump
    from nccl_exporter.parsers.scanner import LogScanner
    from nccl_exporter.postmortem.analysis import analyse
    from nccl_exporter.state.job_log import JobLog

import msgspec

from lab import dumps, log_lines
from lab.log_messages import MESSAGES
from lab.log_stories import STORIES
from nccl_exporter.events import probe
from nccl_exporter.parsers.patterns import RULES


def fuzz_framing(data: bytes) -> None:
    """The first byte picks a chunk size. Neither the lines nor the events may depend on it."""
    size, stream = 1 + sum(data[:1]), data[1:]
    chunks = [stream[at : at + size] for at in range(0, len(stream), size)]
    whole, split = Framer(), Framer()
    assert b"".join(map(split.feed, chunks)) + split.finish() == whole.feed(stream) + whole.finish()
    scanner = LogScanner(now=lambda: log_lines.NOW, count_lines=True, exact=True)
    events = [event for chunk in chunks for event in scanner.feed(chunk)]
    scanner.peek()
    assert events + scanner.finish() == log_lines.scan(stream)


def fuzz_patterns(data: bytes) -> None:
    """From a paste to both reports, which must be fit for a terminal and for a JSON parser."""
    analysis = analyse(log_lines.read(data, paste=True, exact=len(data) % 2 == 0), [])
    assert json.loads(report.as_json(analysis, []))["failed"] == (analysis.verdict.cause != "none")
    assert report.as_text(analysis, []).replace("\n", "").isprintable()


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
            parse_record(record)


def framed(body: bytes) -> bytes:
    return b"nccl-probe 1 %d %08x\n%b" % (len(body), zlib.crc32(body), body)


def framing_seeds() -> list[bytes]:
    text = log_lines.steps(1, 2) + log_lines.timeout(1, time="10:00:00") + "\x1b[31m" + log_lines.raised("KeyError: 1")
    return [b"\x20" + stream for stream in (text.encode(), log_lines.as_cri(text, 90), log_lines.as_docker(text, 90))]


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
    )
    return [body := msgspec.json.encode(record), framed(body)]


TARGETS: dict[str, tuple[Callable[[bytes], None], Callable[[], list[bytes]]]] = {
    "framing": (fuzz_framing, framing_seeds),
    "patterns": (fuzz_patterns, pattern_seeds),
    "inspector": (fuzz_inspector, lambda: [log_lines.INSPECTOR.replace("coll", op).encode() for op in ("coll", "p2p")]),
    "recorder": (fuzz_recorder, recorder_seeds),
    "probe": (fuzz_probe, probe_seeds),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, help="default: each in turn")
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--megabytes", type=int, default=512, help="the cap on resident memory")
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.corpus:
        flags = f"-max_total_time={options.seconds} -seed={options.seed} -rss_limit_mb={options.megabytes}"
        flags += f" -timeout=10 -max_len=8192 -print_final_stats=1 -artifact_prefix={options.target}-"
        atheris.Setup([sys.argv[0], *flags.split(), options.corpus], TARGETS[options.target][0])
        atheris.Fuzz()
    failed = []
    for target in [options.target] if options.target else TARGETS:
        # libFuzzer ends its process, so each target gets one of its own.
        with tempfile.TemporaryDirectory() as corpus:
            for number, seed in enumerate(TARGETS[target][1]()):
                Path(corpus, str(number)).write_bytes(seed)
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--target", target, "--corpus", corpus]
            if subprocess.run(command).returncode:
                failed.append(target)
    sys.exit(f"findings in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
