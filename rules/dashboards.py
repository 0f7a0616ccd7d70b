"""Series that only the dashboards read."""

from rules.labels import JOB
from rules.model import Entry, Record

RULES: list[Entry] = [
    Record(
        "nccl_job:collective_duration_seconds_bucket:rate2m",
        f"""
        sum by ({JOB}, op, size_class, method, le) (
          rate(nccl_collective_duration_seconds_bucket[2m])
        )
        """,
    ),
    Record(
        "nccl_job:collective_bus_bandwidth_bytes_per_second:median",
        f"""
        quantile by ({JOB}, op, size_class) (
          0.5, nccl_collective_bus_bandwidth_bytes_per_second
        )
        """,
    ),
]
