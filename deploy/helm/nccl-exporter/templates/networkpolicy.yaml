{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "nccl-exporter.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "nccl-exporter.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- $from := .Values.networkPolicy.from | default list }}
  {{- if include "nccl-exporter.responder.enabled" . }}
  {{- $labels := include "nccl-exporter.responder.selectorLabels" . | fromYaml }}
  {{- $from = append $from (dict "podSelector" (dict "matchLabels" $labels)) }}
  {{- end }}
  {{- /* A rule with an empty `from` would admit everybody. */}}
  {{- with $from }}
  ingress:
    - ports:
        - {protocol: TCP, port: {{ $.Values.port }}}
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  egress:
    - ports:
        {{- range .Values.networkPolicy.apiServerPorts }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
      {{- with .Values.networkPolicy.apiServerCIDRs }}
      to:
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
{{- end }}
