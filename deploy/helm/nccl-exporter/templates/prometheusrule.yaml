{{- if include "nccl-exporter.wanted" (dict "root" . "enabled" .Values.prometheusRule.enabled "kind" "PrometheusRule") }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "files/prometheus/*.rules.yml" }}
{{- $groups = concat $groups ($.Files.Get $path | fromYaml).groups }}
{{- else }}
{{- fail "files/prometheus must link to deploy/prometheus: install from a checkout, or from `helm package`" }}
{{- end }}
{{- $settings := dict }}
{{- range $groups }}
{{- range .rules }}
{{- if hasPrefix "nccl_setting:" (.record | default "") }}
{{- $_ := set $settings (trimPrefix "nccl_setting:" .record) . }}
{{- end }}
{{- if and .alert (not (hasKey .labels "namespace")) }}
{{- $_ := set .labels "namespace" $.Release.Namespace }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $value := .Values.prometheusRule.settings }}
{{- if not (hasKey $settings $name) }}
{{- fail (printf "prometheusRule.settings.%s is not a setting; there are: %s" $name (keys $settings | sortAlpha | join ", ")) }}
{{- end }}
{{- $rule := get $settings $name }}
{{- if hasSuffix "_url" $name }}
{{- $_ := set $rule.labels "url" (trimSuffix "/" $value) }}
{{- else }}
{{- $_ := set $rule "expr" (printf "vector(%v)" (float64 $value)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "nccl-exporter.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
