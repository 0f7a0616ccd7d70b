{{- if include "nccl-exporter.responder.enabled" . }}
{{- $name := include "nccl-exporter.responder.fullname" . }}
{{- $actions := .Values.responder.actions }}
{{- $rules := list }}
{{- if or (has "event" $actions) (has "delete-pod" $actions) }}
{{- $rules = append $rules (dict "resources" (list "pods" "namespaces") "verbs" (list "get")) }}
{{- end }}
{{- if has "delete-pod" $actions }}
{{- /* To check that the pod's owner would start the job again. */}}
{{- range $group, $resource := dict "batch" "jobs" "jobset.x-k8s.io" "jobsets" "batch.volcano.sh" "jobs" }}
{{- $rules = append $rules (dict "apiGroups" (list $group) "resources" (list $resource) "verbs" (list "get")) }}
{{- end }}
{{- end }}
{{- if not .Values.responder.dryRun }}
{{- $changes := dict "event" (list "events" "create") "condition" (list "nodes/status" "patch") "delete-pod" (list "pods" "delete") }}
{{- range $actions }}
{{- $rules = append $rules (dict "resources" (list (first (get $changes .))) "verbs" (rest (get $changes .))) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
{{ include "nccl-exporter.responder.metadata" (dict "root" .) }}
{{- if and .Values.rbac.create $actions }}
{{- /* In its own namespace it lists the exporters, to check that the evidence came from them. */}}
{{- range $kind, $granted := dict "ClusterRole" $rules "Role" (list (dict "resources" (list "pods") "verbs" (list "list"))) }}
{{- if $granted }}
{{- $metadata := include "nccl-exporter.responder.metadata" (dict "root" $ "clusterWide" (eq $kind "ClusterRole")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ $metadata }}
rules:
  {{- range $granted }}
  - {{ merge (dict) . (dict "apiGroups" (list "")) | toJson }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ $metadata }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $name }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
