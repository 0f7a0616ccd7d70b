# GPUs and the exporter itself. None of these pages: a fault that stops a job is paged as that job's stall.
# Needs settings.rules.yml.
groups:
  - name: nccl-nodes
    interval: 30s
    rules:
      # The node behind each target, remembered while the target is down. Scrapes need not add a node label.
      - record: nccl_exporter:node:info
        expr: |
          topk by (cluster, instance) (1, group by (cluster, instance, node) (nccl_exporter_build_info))
          or on (cluster, instance) (nccl_exporter:node:info and on (cluster, instance) up == 0)

      - alert: NcclGpuLost
        expr: |
          max by (cluster, node, gpu, uuid) (
            (nccl_gpu_lost == 1)
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} is lost
          description: The driver can no longer reach it.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclgpulost'
          dashboard_url: &node_dashboard |-
            {{ range query "topk(1, nccl_setting:grafana_url)" }}{{ .Labels.url }}{{ end }}/d/nccl-node?var-node={{ urlquery $labels.node }}

      - alert: NcclGpuCriticalXid
        expr: |
          max by (cluster, node, gpu, uuid, pci_bus_id, xid) (
            (nccl_gpu_last_xid_timestamp_seconds{xid_severity="critical"} > time() - scalar(max(nccl_setting:xid_seconds)))
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        labels:
          severity: warning
        annotations:
          summary: Xid {{ $labels.xid }} on {{ $labels.node }}{{ with $labels.gpu }}, GPU {{ . }}{{ end }}
          description: The device at {{ $labels.pci_bus_id }} last reported it at {{ humanizeTimestamp $value }}.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclgpucriticalxid'
          dashboard_url: *node_dashboard

      # The driver's count returns to 0 when the GPU is reset, which is also the cure.
      - alert: NcclGpuUncorrectableEcc
        expr: |
          max by (cluster, node, gpu, uuid) (
            (nccl_gpu_ecc_errors_total{kind="uncorrectable"} > 0)
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} has uncorrectable memory errors
          description: 'Errors since its last reset: {{ $value }}.'
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclgpuuncorrectableecc'
          dashboard_url: *node_dashboard

      - alert: NcclGpuRowRemapFailed
        expr: |
          max by (cluster, node, gpu, uuid) (
            (nccl_gpu_row_remap_failed == 1)
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} could not replace a bad memory row
          description: A reset does not mend this.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclgpurowremapfailed'
          dashboard_url: *node_dashboard

      - alert: NcclGpuThrottled
        expr: |
          max by (cluster, node, gpu, uuid, reason) (
            (nccl_gpu_throttled{reason=~"sw_thermal|hw_thermal|power_brake"} == 1)
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        for: 5m
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'GPU {{ $labels.gpu }} on {{ $labels.node }} is throttled: {{ $labels.reason }}'
          description: Its clocks are held down, and every job that uses it runs at its pace.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclgputhrottled'
          dashboard_url: *node_dashboard

      - alert: NcclGpuNvlinkDown
        expr: |
          max by (cluster, node, gpu, uuid) (
            (nccl_gpu_nvlinks_down > 0)
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        for: 1m
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} has lost NVLinks
          description: 'Links down: {{ $value }}.'
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclgpunvlinkdown'
          dashboard_url: *node_dashboard

      # Any target that has been an exporter, and any that is named like one and has never answered.
      - alert: NcclExporterDown
        expr: |
          nccl_exporter:node:info and on (cluster, instance) max by (cluster, instance) (up) == 0
          or on (cluster, instance) group by (cluster, instance, node) (up{job=~".*nccl.exporter.*"} == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The exporter on {{ or $labels.node $labels.instance }} is down
          description: Prometheus cannot scrape {{ $labels.instance }}, so no rank there can be named in a stall.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclexporterdown'
          dashboard_url: *node_dashboard

      - alert: NcclExporterBlind
        expr: |
          group by (cluster, node, collector) (
            (nccl_exporter_collector_up == 0 unless nccl_exporter_collector_expected == 0)
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.collector }} collector on {{ $labels.node }} does not work
          description: What it would have seen raises no alert. `nccl-exporter doctor` on the node says why.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclexporterblind'
          dashboard_url: *node_dashboard

      - alert: NcclExporterBehind
        expr: |
          max by (cluster, node) (
            (nccl_exporter_log_unread_bytes > scalar(max(nccl_setting:unread_log_bytes)))
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The exporter on {{ $labels.node }} cannot keep up with the logs
          description: '{{ humanize1024 $value }}B are unread, so timeouts and failures are seen late.'
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclexporterbehind'
          dashboard_url: *node_dashboard

      - alert: NcclSettingsMissing
        expr: absent(nccl_setting:confirm_seconds)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The nccl-exporter rules have no settings
          description: Nothing can page until settings.rules.yml is loaded beside the other rule files.
          runbook_url: docs/runbooks.md#ncclsettingsmissing
