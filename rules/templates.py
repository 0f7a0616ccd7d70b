"""Pieces of Go template that the alerts share."""

import zlib
from inspect import cleandoc

from rules.labels import JOB_LABELS
from rules.settings import DEFAULT_GRAFANA, PAGE_MIN_GPUS

_JOB_TITLE = "{{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }}"
_MATCHERS = ",".join(f"{label}=%q" for label in JOB_LABELS)
_VALUES = " ".join(f"$labels.{label}" for label in JOB_LABELS)
_DEFINE_JOB = '{{- $job := printf "' + _MATCHERS + '" ' + _VALUES + " -}}\n"


def expand(template: str) -> str:
    """In any annotation, `<job>` is the job's name for a person, and `$job` holds the matchers that select it."""
    text = cleandoc(template).replace("<job>", _JOB_TITLE)
    return _DEFINE_JOB + text if "$job" in text else text


def _url(setting: str) -> str:
    return '{{ range query "topk(1, nccl_setting:' + setting + ')" }}{{ reReplaceAll "/+$" "" .Labels.url }}{{ end }}'


def runbook_panel(alert: str) -> int:
    """Its id in the Runbooks dashboard, which must not change as alerts are added."""
    return zlib.crc32(alert.encode()) % 1_000_000


def runbook_link(alert: str, has_settings: bool) -> str:
    in_grafana = f"/d/nccl-runbooks?viewPanel={runbook_panel(alert)}"
    if not has_settings:
        return DEFAULT_GRAFANA + in_grafana
    return (
        '{{ with query `nccl_setting:runbook_url{url!=""}` }}{{ (first .).Labels.url }}#' + alert.lower() + "\n"
        "{{- else }}" + _url("grafana_url") + in_grafana + "{{ end }}"
    )


# kube-prometheus-stack groups by this label, and an AlertmanagerConfig matches on it.
NAMESPACE = "{{ $labels.training_namespace }}"
# A change of label would be a second alert, so the size is still known for a while after the job's nodes have gone.
PAGING_SEVERITY = (
    "{{ if printf `last_over_time(nccl_job:world_size:max{%s}[1h]) < "
    + str(PAGE_MIN_GPUS)
    + "` $job | query }}warning{{ else }}critical{{ end }}"
)
_CLUSTER = "\n{{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}"
JOB_DASHBOARD = (
    _url("grafana_url") + "/d/nccl-job\n"
    '{{- "" }}?var-training_namespace={{ urlquery $labels.training_namespace }}'
    "&var-training_job={{ urlquery $labels.training_job }}" + _CLUSTER
)
# The dashboard's verdict is of the end of its range, so the link shows the same next morning.
JOB_DASHBOARD_AS_PAGED = (
    JOB_DASHBOARD + '\n{{- range query "(time() - 3600) * 1000" }}&from={{ printf "%.0f" .Value }}{{ end }}'
    '\n{{- range query "time() * 1000" }}&to={{ printf "%.0f" .Value }}{{ end }}'
)
NODE_DASHBOARD = _url("grafana_url") + "/d/nccl-node?var-node={{ urlquery $labels.node }}" + _CLUSTER
