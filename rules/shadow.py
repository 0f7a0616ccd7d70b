"""Shadow mode. Prometheus sends only alerts that fire, so one that stays pending reaches no Alertmanager at all."""

from dataclasses import replace

from rules.labels import JOB
from rules.model import Alert, Comment, Entry, Record
from rules.settings import PAGE_MIN_GPUS
from rules.templates import PAGING_SEVERITY

SHADOW_MODE_IS_ON = "nccl_setting:shadow_mode == 1"
_NEVER = "3650d"


def with_shadow(name: str, alert: Alert) -> list[Entry]:
    """The alert's condition is recorded as `name`. In shadow mode a twin of the alert takes its place."""
    condition = Record(name, alert.expr)
    # A pending alert knows no keep_firing_for.
    held = f"max_over_time({condition.name}[{alert.keep_firing_for}])" if alert.keep_firing_for else condition.name
    twin = replace(
        alert,
        expr=f"{held} and on () {SHADOW_MODE_IS_ON}\nunless on ({JOB}) nccl_job:world_size:max < {PAGE_MIN_GPUS}",
        for_=_NEVER,
        keep_firing_for=None,
        severity=alert.severity.replace(PAGING_SEVERITY, "shadow"),
        description="It would have fired, were it not for shadow mode.",
    )
    return [
        condition,
        replace(alert, expr=f"{condition.name} unless on () {SHADOW_MODE_IS_ON}"),
        Comment("Its twin for shadow mode."),
        twin,
    ]
