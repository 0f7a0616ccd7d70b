"""The labels that tell one job from another, and one attempt from another."""

from collections.abc import Iterable

JOB_LABELS = ("cluster", "training_namespace", "training_job")
JOB = ", ".join(JOB_LABELS)
SUSPECT = f"{JOB}, rank, node, state, basis, fault, frame"


def current(series: str) -> str:
    """Less what is left of an earlier attempt."""
    return f"{series} unless on ({JOB}, node) nccl_node:superseded:info"


def any_of(values: Iterable[str]) -> str:
    """A regular expression for a label."""
    return "|".join(values)
