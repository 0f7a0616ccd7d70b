{{- if include "nccl-exporter.wanted" (dict "root" . "enabled" .Values.podMonitor.enabled "kind" "PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "nccl-exporter.metadata" (dict "root" . "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "nccl-exporter.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      scheme: {{ ternary "http" "https" (empty .Values.tls.secretName) }}
      {{- with .Values.podMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: nccl-exporter}
        # A series then outlives the exporter's pod, and with it an alert that is firing.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: labeldrop, regex: pod|container}
        {{- with .Values.podMonitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podMonitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
