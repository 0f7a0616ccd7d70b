"""`nccl-exporter analyze`: the post-mortem of one job's logs and Flight Recorder dumps."""

import argparse

from nccl_exporter.blame import Status
from nccl_exporter.commands.reader import Reader
from nccl_exporter.outputs import report
from nccl_exporter.outputs.terminal import print_report
from nccl_exporter.postmortem.analysis import analyse
from nccl_exporter.sources.inputs import InputError, find_inputs

_HEALTHY, _FAILED = 0, 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="one job's logs, dumps, bundle or folders of them; - is standard input"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text", help="of the report (default: text)")


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.step_patterns)
    reader.read_all(find_inputs(args.paths))
    analysis = analyse(reader.log, reader.dumps, reader.bundles)
    if analysis.saved and analysis.saved.job.status is Status.UNKNOWN and reader.has_only_bundles:
        raise InputError("too little of the job was in sight when the bundle was saved; `inspect --bundle` shows it")
    write = report.as_json if args.format == "json" else report.as_text
    print_report(write(analysis, reader.notes()))
    return _FAILED if analysis.verdict.failed else _HEALTHY
