"""`nccl-exporter goodput`: where a period's GPU-hours went."""

import argparse
import asyncio
import sys

from nccl_exporter.config import Parser, add_client_config, checked
from nccl_exporter.goodput.totals import by_namespace
from nccl_exporter.outputs import goodput
from nccl_exporter.outputs.terminal import print_report
from nccl_exporter.parsers.durations import parse_duration
from nccl_exporter.sources.remote.client import load_client
from nccl_exporter.sources.remote.goodput import read_period
from nccl_exporter.sources.remote.prometheus import Prometheus

_WRITERS = {"text": goodput.as_text, "json": goodput.as_json, "csv": goodput.as_csv}
_PATIENCE = 120.0  # as long as Prometheus lets a query run
_LONGEST_PERIOD = 3650 * 86400


def _period(text: str) -> float:
    if (seconds := parse_duration(text)) > _LONGEST_PERIOD:
        raise ValueError("the longest period is ten years")
    return seconds


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--prometheus", metavar="URL", required=True, help="the Prometheus that has goodput.rules.yml")
    add("--since", default="7d", type=checked(_period), metavar="DURATION", help="how far back to count (default: 7d)")
    add("--by", choices=("namespace", "job"), default="namespace", help="what a row is (default: namespace)")
    add("--format", choices=tuple(_WRITERS), default="text", help="(default: text)")
    add("--cluster", metavar="NAME", help="count only this `cluster` label (default: all)")
    add_client_config(parser, "prometheus", "Prometheus")


def run(args: argparse.Namespace) -> int:
    prometheus = Prometheus(args.prometheus, load_client(args.prometheus_config), _PATIENCE)
    period = asyncio.run(read_period(prometheus, args.since, args.cluster))
    print_report(_WRITERS[args.format](period, period.jobs if args.by == "job" else by_namespace(period.jobs)))
    if args.format == "csv":
        sys.stderr.writelines(f"nccl-exporter goodput: {caveat}\n" for caveat in goodput.caveats(period))
    return 0
