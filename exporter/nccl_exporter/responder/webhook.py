"""Alertmanager's JSON."""

import msgspec
from msgspec import Struct

from nccl_exporter import limits
from nccl_exporter.events.base import JobKey

STALL_ALERT = "NcclJobStalled"
INCIDENT_ALERTS = (STALL_ALERT, "NcclWatchdogTimeout", "NcclJobFailed")


class _Labels(Struct):
    alertname: str = ""
    cluster: str = ""
    training_namespace: str = ""
    training_job: str = ""


class _Alert(Struct):
    labels: _Labels
    status: str = "firing"


class _Delivery(Struct):
    alerts: list[_Alert]


def paged_jobs(body: bytes, cluster: str | None = None) -> list[JobKey]:
    """Raises ValueError. An incident's end is seen by looking, so resolved alerts are passed over."""
    try:
        alerts = msgspec.json.decode(body, type=_Delivery).alerts
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"this is not Alertmanager's JSON: {error}") from None
    firing = (alert.labels for alert in alerts if alert.status == "firing")
    jobs = dict.fromkeys(
        JobKey(labels.training_namespace, labels.training_job)
        for labels in firing
        if labels.alertname in INCIDENT_ALERTS and labels.training_job and cluster in (None, labels.cluster)
    )
    if len(jobs) > limits.WEBHOOK_JOBS:
        raise ValueError(f"one delivery may name at most {limits.WEBHOOK_JOBS:,} jobs")
    if any(len(text) > limits.LABEL_CHARS or not text.isprintable() for job in jobs for text in job):
        raise ValueError("it names a job as no exporter would")
    return list(jobs)
