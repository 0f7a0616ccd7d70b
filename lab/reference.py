"""Writes the reference tables in docs/ from the code. A test fails when they drift."""

import argparse
import re
from pathlib import Path

from nccl_exporter.config import daemon_parser
from nccl_exporter.outputs.metrics.exposition import declared_metrics

DOCS = Path(__file__).parents[1] / "docs"
_GENERATED = re.compile(r"(<!-- generated: make generate -->\n).*(<!-- end -->)", re.DOTALL)


def metrics_table():
    rows = ["| Metric | Type | Labels | Meaning |", "|---|---|---|---|"]
    for metric in sorted(declared_metrics()):
        labels = ", ".join(metric.labels).replace("training_namespace, training_job", "JOB")
        rows.append(f"| `{metric.name}` | {metric.kind} | {labels} | {metric.help} |")
    return rows


def flags_table():
    rows = ["| Flag | Meaning |", "|---|---|"]
    for action in daemon_parser()._actions:
        if getattr(action, "env_var", None):
            flag = action.option_strings[0]
            if isinstance(action, argparse.BooleanOptionalAction):
                flag = f"--[no-]{flag[2:]}"
            else:
                flag += " " + (action.metavar or "\\|".join(action.choices))
            rows.append(f"| `{flag}` | {action.help % {'default': action.default}} |")
    return rows


TABLES = {"metrics.md": metrics_table, "configuration.md": flags_table}


def rendered(page):
    table = "\n".join(TABLES[page]()) + "\n"
    text, count = _GENERATED.subn(lambda found: found[1] + table + found[2], (DOCS / page).read_text())
    assert count == 1, f"{page} has no generated section"
    return text


if __name__ == "__main__":
    for name in TABLES:
        (DOCS / name).write_text(rendered(name))
