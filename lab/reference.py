"""Writes the reference tables in docs/ from the code. A test fails when they drift."""

import argparse
import re
from pathlib import Path

from nccl_exporter.commands import respond
from nccl_exporter.config import daemon_parser
from nccl_exporter.outputs.metrics import catalogue, gpus, ports
from nccl_exporter.outputs.metrics.base import Metric
from nccl_exporter.responder.metrics import Counters

DOCS = Path(__file__).parents[1] / "docs"
_GENERATED = re.compile(r"(<!-- generated: make generate -->\n).*?(<!-- end -->)", re.DOTALL)


def declared_metrics():
    return [each for module in (catalogue, gpus, ports) for each in vars(module).values() if isinstance(each, Metric)]


def _metric_rows(metrics):
    rows = ["| Metric | Type | Labels | Meaning |", "|---|---|---|---|"]
    for metric in sorted(metrics):
        labels = ", ".join(metric.labels).replace("training_namespace, training_job", "JOB")
        rows.append(f"| `{metric.name}` | {metric.kind} | {labels} | {metric.help} |")
    return rows


def flags_table(parser):
    rows = ["| Flag | Meaning |", "|---|---|"]
    for action in parser._actions:
        if getattr(action, "env_var", None):
            flag = action.option_strings[0]
            if isinstance(action, argparse.BooleanOptionalAction):
                flag = f"--[no-]{flag[2:]}"
            elif action.nargs != 0:
                flag += " " + (action.metavar or "\\|".join(action.choices))
            rows.append(f"| `{flag}` | {action.help % {'default': action.default}} |")
    return rows


TABLES = {
    "metrics.md": lambda: [_metric_rows(declared_metrics()), _metric_rows(Counters().declared)],
    "configuration.md": lambda: [flags_table(daemon_parser())],
    "responder.md": lambda: [flags_table(respond.parser())],
}


def rendered(page):
    tables = TABLES[page]()
    text = _GENERATED.sub(
        lambda found: found[1] + "\n".join(tables.pop(0)) + "\n" + found[2], (DOCS / page).read_text()
    )
    assert not tables, f"{page} lacks a generated section"
    return text


if __name__ == "__main__":
    for name in TABLES:
        (DOCS / name).write_text(rendered(name))
