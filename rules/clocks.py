"""Puts the times that nodes export on Prometheus's clock, as inspection/clocks.py does for `inspect`."""

from rules.model import Comment, Entry, Heading, Record

_OFFSET = "nccl_node:clock_offset:seconds"

RULES: list[Entry] = [
    Heading("Clocks"),
    Comment("How far a node's clock is ahead. Under half a second may be only the time that a scrape takes to arrive."),
    Record(
        _OFFSET,
        """
        min by (cluster, instance) (
          round(nccl_exporter_time_seconds - timestamp(nccl_exporter_time_seconds), 0.1)
          and abs(nccl_exporter_time_seconds - timestamp(nccl_exporter_time_seconds)) > 0.5
        )
        """,
    ),
]


def corrected(series: str) -> str:
    """A node's own timestamps, before anything has dropped their `instance`."""
    return f"({series} - on (cluster, instance) group_left () {_OFFSET} or {series})"
