{{- /* Kubernetes fills this Secret in, so the chart renders the same each time and the plain manifest holds no secret. */}}
{{- if not (.Values.token).existingSecret }}
{{- $name := include "nccl-exporter.tokenSecret" . }}
apiVersion: v1
kind: ServiceAccount
{{ include "nccl-exporter.metadata" (dict "root" . "name" $name) }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
{{- $account := dict "kubernetes.io/service-account.name" $name }}
{{ include "nccl-exporter.metadata" (dict "root" . "name" $name "annotations" $account "labels" (dict "nccl-exporter/token" "true")) }}
type: kubernetes.io/service-account-token
{{- end }}
