{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
{{- $name := printf "%s-%s" (include "nccl-exporter.fullname" $) (base $path | trimSuffix ".json" | replace "_" "-") }}
---
apiVersion: v1
kind: ConfigMap
{{ include "nccl-exporter.metadata" (merge (dict "root" $ "name" $name) $.Values.dashboards) }}
data:
  {{- /* Grafana's sidecar writes every chart's files into one folder, so the key must be ours alone. */}}
  {{ $name }}.json: {{ $.Files.Get $path | mustFromJson | toRawJson | quote }}
{{- else }}
{{- fail "files/dashboards must link to grafana/dashboards: install from a checkout, or from `helm package`" }}
{{- end }}
{{- end }}
