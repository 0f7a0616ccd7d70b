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
# How the names of the metrics begin that people seldom query themselves, after `nccl_`.
_RULES_INPUTS = (
    *("attempt_", "awaited_", "cycle_", "failed_link_", "feed_", "halted_", "longest_wait_", "quoted_", "reached_"),
    *("replayed_", "sign_", "uncounted_", "unsure_", "waiting_call_"),
    *("job_claimed_", "job_interrupted_", "job_mixed_", "job_surely_", "job_unjoined_"),
)


def declared_metrics():
    return [each for module in (catalogue, gpus, ports) for each in vars(module).values() if isinstance(each, Metric)]


def _metric_rows(metrics):
    """The page says how a name tells its metric's type."""
    rows = ["| Metric | Labels | Meaning |", "|---|---|---|"]
    for metric in sorted(metrics):
        labels = ", ".join(metric.labels).replace("training_namespace, training_job", "JOB")
        rows.append(f"| `{metric.name}` | {labels} | {metric.help} |")
    return rows


def _metric_tables():
    jobs, of_gpus, node, inputs = sections = [], [], [], []
    for metric in declared_metrics():
        name = metric.name.removeprefix("nccl_")
        if name.startswith("gpu_"):
            of_gpus.append(metric)
        elif name.startswith(("exporter_", "node_", "port_")):
            node.append(metric)
        else:
            (inputs if name.startswith(_RULES_INPUTS) else jobs).append(metric)
    return [_metric_rows(metrics) for metrics in (*sections, Counters().declared)]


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
    "metrics.md": _metric_tables,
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
