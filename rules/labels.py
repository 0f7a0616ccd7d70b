"""The labels that tell one job from another, and one attempt from another."""

from collections.abc import Iterable
from textwrap import indent

JOB_LABELS = ("cluster", "training_namespace", "training_job")
JOB = ", ".join(JOB_LABELS)
SUSPECT = f"{JOB}, rank, node, state, basis, fault, frame"


def current(series: str) -> str:
    """Less what is left of an earlier attempt."""
    return f"{series} unless on ({JOB}, node) nccl_node:superseded:info"


def with_owner(expr: str) -> str:
    """Adds the job's owner and queue. A label's template cannot: where it comes out empty, ALERTS shows its source."""
    inner = indent(expr, "  ")
    return f"(\n{inner}\n) * on ({JOB}) group_left (owner, queue) nccl_job:owner:info\nor on ({JOB}) (\n{inner}\n)"


def any_of(values: Iterable[str]) -> str:
    """A regular expression for a label."""
    return "|".join(values)
