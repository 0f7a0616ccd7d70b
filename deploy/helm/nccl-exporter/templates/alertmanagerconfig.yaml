{{- /* The Operator lets each of these match only alerts with the label namespace of its own. */}}
{{- range $namespace, $receiver := .Values.alertmanagerConfig.receivers }}
---
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
{{ include "nccl-exporter.metadata" (dict "root" $ "namespace" $namespace "labels" $.Values.alertmanagerConfig.labels) }}
spec:
  route:
    receiver: team
    matchers:
      - {name: alertname, matchType: =~, value: Nccl.+}
      - {name: severity, matchType: =~, value: critical|warning}
    groupBy: [alertname, cluster, training_namespace, training_job]
    groupWait: 1m
    groupInterval: 5m
    repeatInterval: 12h
    routes:
      # The rules have already waited. A long interval would swallow a job's second stall.
      - matchers:
          - {name: severity, matchType: "=", value: critical}
        groupWait: 0s
        groupInterval: 15s
        repeatInterval: 4h
  receivers:
    - {{- merge (dict "name" "team") $receiver | toYaml | nindent 6 }}
{{- end }}
