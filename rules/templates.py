"""Pieces of Go template that the alerts share."""

from inspect import cleandoc

from rules.labels import JOB_LABELS

_JOB_TITLE = "{{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }}"
_MATCHERS = ",".join(f"{label}=%q" for label in JOB_LABELS)
_VALUES = " ".join(f"$labels.{label}" for label in JOB_LABELS)
_DEFINE_JOB = '{{- $job := printf "' + _MATCHERS + '" ' + _VALUES + " -}}\n"


def expand(template: str) -> str:
    """In any annotation, `<job>` is the job's name for a person, and `$job` holds the matchers that select it."""
    text = cleandoc(template).replace("<job>", _JOB_TITLE)
    return _DEFINE_JOB + text if "$job" in text else text


def _url(setting: str) -> str:
    return '{{ range query "topk(1, nccl_setting:' + setting + ')" }}{{ .Labels.url }}{{ end }}'


PAGE_SEVERITY = '{{ if query "nccl_setting:shadow_mode == 1" }}shadow{{ else }}critical{{ end }}'
RUNBOOKS = _url("runbook_url")
JOB_DASHBOARD = (
    _url("grafana_url") + "/d/nccl-job\n"
    '{{- "" }}?var-training_namespace={{ urlquery $labels.training_namespace }}'
    "&var-training_job={{ urlquery $labels.training_job }}"
)
NODE_DASHBOARD = _url("grafana_url") + "/d/nccl-node?var-node={{ urlquery $labels.node }}"
