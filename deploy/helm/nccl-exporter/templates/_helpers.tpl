{{- define "nccl-exporter.name" -}}
{{- .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "nccl-exporter.fullname" -}}
{{- $name := include "nccl-exporter.name" . }}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- /* A DaemonSet's selector cannot change: never add to these. */}}
{{- define "nccl-exporter.selectorLabels" -}}
app.kubernetes.io/name: {{ include "nccl-exporter.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* The metadata of an object. Takes root, and optionally name, labels, annotations, namespace and clusterWide. */}}
{{- define "nccl-exporter.metadata" -}}
{{- $own := dict "app.kubernetes.io/version" .root.Chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service }}
{{- $selector := include "nccl-exporter.selectorLabels" .root | fromYaml -}}
metadata:
  name: {{ .name | default (include "nccl-exporter.fullname" .root) | quote }}
  {{- if not .clusterWide }}
  namespace: {{ .namespace | default .root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- merge (dict) (.labels | default dict) $selector $own | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "nccl-exporter.serviceAccountName" -}}
{{- .Values.serviceAccount.name | default (ternary (include "nccl-exporter.fullname" .) "default" .Values.serviceAccount.create) }}
{{- end }}

{{- define "nccl-exporter.image" -}}
{{- with .Values.image }}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- /* Whether to create one of the Prometheus Operator's objects. Takes root, enabled and kind. */}}
{{- define "nccl-exporter.wanted" -}}
{{- $known := .root.Capabilities.APIVersions.Has (printf "monitoring.coreos.com/v1/%s" .kind) }}
{{- if or (eq (toString .enabled) "true") (and (eq (toString .enabled) "auto") $known) }}true{{ end }}
{{- end }}

{{- /* Where ranks leave their records in the minimal profile. It is in memory, so no rank waits for a disk. */}}
{{- define "nccl-exporter.ranksFolder" -}}/run/nccl-exporter/ranks{{- end }}

{{- define "nccl-exporter.tokenSecret" -}}
{{- (.Values.token).existingSecret | default (printf "%s-token" (include "nccl-exporter.fullname" . | trunc 57 | trimSuffix "-")) }}
{{- end }}

{{- /* With `items`, a pod waits until the Secret has its key. */}}
{{- define "nccl-exporter.tokenVolume" -}}
- name: token
  secret:
    secretName: {{ include "nccl-exporter.tokenSecret" . | quote }}
    items: [{key: token, path: token}]
{{- end }}

{{- /* Where every command looks by default. */}}
{{- define "nccl-exporter.tokenMount" -}}
- {name: token, mountPath: /etc/nccl-exporter/token, subPath: token, readOnly: true}
{{- end }}
