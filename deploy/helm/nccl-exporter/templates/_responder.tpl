{{- /* The responder's names. Its labels must not match the DaemonSet's selector. */}}

{{- define "nccl-exporter.responder.enabled" -}}
{{- if (.Values.responder).enabled }}true{{ end }}
{{- end }}

{{- define "nccl-exporter.responder.fullname" -}}
{{- include "nccl-exporter.fullname" . | trunc 53 | trimSuffix "-" }}-responder
{{- end }}

{{- define "nccl-exporter.responder.selectorLabels" -}}
app.kubernetes.io/name: {{ printf "%s-responder" (include "nccl-exporter.name" . | trunc 53 | trimSuffix "-") | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* Takes what nccl-exporter.metadata does. */}}
{{- define "nccl-exporter.responder.metadata" -}}
{{- $labels := merge (include "nccl-exporter.responder.selectorLabels" .root | fromYaml) (.labels | default dict) }}
{{- $own := dict "name" (include "nccl-exporter.responder.fullname" .root) "labels" $labels }}
{{- include "nccl-exporter.metadata" (merge $own (omit . "labels")) }}
{{- end }}

{{- define "nccl-exporter.responder.url" -}}
{{- $scheme := ternary "http" "https" (empty .Values.responder.configSecret.web) }}
{{- printf "%s://%s.%s.svc:%v" $scheme (include "nccl-exporter.responder.fullname" .) .Release.Namespace .Values.responder.port }}
{{- end }}

{{- define "nccl-exporter.responder.healthCheck" -}}
{{- if .Values.responder.configSecret.web -}}
{{- /* The kubelet has no client certificate. */ -}}
tcpSocket:
  port: web
{{- else -}}
httpGet:
  path: /healthz
  port: web
{{- end }}
timeoutSeconds: 10
{{- end }}
