# promtool tests of the GPU and exporter warnings.
rule_files: [../../deploy/prometheus/*.rules.yml]
evaluation_interval: 1m
group_eval_order: [nccl-settings, nccl-nodes, nccl-stalls, nccl-jobs, nccl-performance]
tests:
  - name: a lost GPU
    interval: 1m
    input_series:
      - &node {series: 'nccl_exporter_build_info{instance="a:10128",node="a"}', values: 1x70}
      - {series: 'nccl_gpu_trouble{instance="a:10128",gpu="3",uuid="GPU-a3",kind="lost"}', values: _ 1}
    alert_rule_test:
      - {eval_time: 0m, alertname: NcclGpuLost, exp_alerts: []}
      - eval_time: 1m
        alertname: NcclGpuLost
        exp_alerts:
          - exp_labels: {node: a, gpu: '3', uuid: GPU-a3, severity: warning}
            exp_annotations:
              summary: GPU 3 on a is lost
              description: The driver can no longer reach it.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=886242
              dashboard_url: &dashboard http://localhost:3000/d/nccl-node?var-node=a

  - name: a critical Xid warns for an hour, and an application's Xid not at all
    interval: 1m
    input_series:
      - *node
      - {series: 'nccl_gpu_last_xid_timestamp_seconds{instance="a:10128",gpu="3",uuid="GPU-a3",pci_bus_id="0000:9b:00",xid="79",xid_severity="critical"}', values: _ 30x70}
      - {series: 'nccl_gpu_last_xid_timestamp_seconds{instance="a:10128",gpu="3",uuid="GPU-a3",pci_bus_id="0000:9b:00",xid="31",xid_severity="application"}', values: '0x70'}
    alert_rule_test:
      - {eval_time: 0m, alertname: NcclGpuCriticalXid, exp_alerts: []}
      - eval_time: 1m
        alertname: NcclGpuCriticalXid
        exp_alerts:
          - exp_labels: {node: a, gpu: '3', uuid: GPU-a3, xid: '79', pci_bus_id: '0000:9b:00', severity: warning}
            exp_annotations:
              summary: Xid 79 on a, GPU 3
              description: The device at 0000:9b:00 last reported it at 1970-01-01 00:00:30 +0000 UTC.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=124080
              dashboard_url: *dashboard
      - {eval_time: 61m, alertname: NcclGpuCriticalXid, exp_alerts: []}

  - name: uncorrectable errors
    interval: 1m
    input_series:
      - *node
      - {series: 'nccl_gpu_trouble{instance="a:10128",gpu="3",uuid="GPU-a3",kind="uncorrectable_ecc"}', values: _ 2}
    alert_rule_test:
      - {eval_time: 0m, alertname: NcclGpuUncorrectableEcc, exp_alerts: []}
      - eval_time: 1m
        alertname: NcclGpuUncorrectableEcc
        exp_alerts:
          - exp_labels: {node: a, gpu: '3', uuid: GPU-a3, severity: warning}
            exp_annotations:
              summary: GPU 3 on a has uncorrectable memory errors
              description: 'Errors since its last reset: 2.'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=904975
              dashboard_url: *dashboard

  - name: a failed remap
    interval: 1m
    input_series: [*node, {series: 'nccl_gpu_trouble{instance="a:10128",gpu="3",uuid="GPU-a3",kind="row_remap_failed"}', values: _ 1}]
    alert_rule_test:
      - {eval_time: 0m, alertname: NcclGpuRowRemapFailed, exp_alerts: []}
      - eval_time: 1m
        alertname: NcclGpuRowRemapFailed
        exp_alerts:
          - exp_labels: {node: a, gpu: '3', uuid: GPU-a3, severity: warning}
            exp_annotations:
              summary: GPU 3 on a could not replace a bad memory row
              description: A reset does not mend this.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=112765
              dashboard_url: *dashboard

  - name: the power brake
    interval: 1m
    input_series:
      - *node
      - {series: 'nccl_gpu_trouble{instance="a:10128",gpu="3",uuid="GPU-a3",kind="throttled",reason="power_brake"}', values: _x5 1x15}
    alert_rule_test:
      - {eval_time: 9m, alertname: NcclGpuThrottled, exp_alerts: []}
      - eval_time: 10m
        alertname: NcclGpuThrottled
        exp_alerts:
          - exp_labels: {node: a, gpu: '3', uuid: GPU-a3, reason: power_brake, severity: warning}
            exp_annotations:
              summary: 'GPU 3 on a is throttled: power_brake'
              description: Its clocks are held down, and every job that uses it runs at its pace.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=460867
              dashboard_url: *dashboard

  - name: NVLinks down
    interval: 1m
    input_series: [*node, {series: 'nccl_gpu_trouble{instance="a:10128",gpu="3",uuid="GPU-a3",kind="nvlinks_down"}', values: _ _ 2 2}]
    alert_rule_test:
      - {eval_time: 2m, alertname: NcclGpuNvlinkDown, exp_alerts: []}
      - eval_time: 3m
        alertname: NcclGpuNvlinkDown
        exp_alerts:
          - exp_labels: {node: a, gpu: '3', uuid: GPU-a3, severity: warning}
            exp_annotations:
              summary: GPU 3 on a has lost NVLinks
              description: 'Links down: 2.'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=671779
              dashboard_url: *dashboard

  - name: an exporter that goes down keeps its node's name, whatever its scrape job is called
    interval: 1m
    input_series:
      - {series: 'nccl_exporter_build_info{instance="a:10128",node="a"}', values: 1 stale}
      - {series: 'up{job="pods",instance="a:10128"}', values: 1 0x60}
      - {series: 'up{job="pods",instance="a:9100"}', values: '0x60'}
    alert_rule_test:
      - {eval_time: 5m, alertname: NcclExporterDown, exp_alerts: []}
      - eval_time: 60m
        alertname: NcclExporterDown
        exp_alerts:
          - exp_labels: {node: a, instance: 'a:10128', severity: warning}
            exp_annotations:
              summary: The exporter on a is down
              description: Prometheus cannot scrape a:10128, so no rank there can be named in a stall.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=637240
              dashboard_url: *dashboard

  - name: an exporter that has never answered
    interval: 1m
    input_series:
      - {series: 'up{job="monitoring/nccl-exporter",instance="a:10128"}', values: '0x10'}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="NcclExporterDown",alertstate="firing"})', eval_time: 5m, exp_samples: [{labels: '{}', value: 1}]}

  - name: a broken collector, but not one with nothing to read
    interval: 1m
    input_series:
      - *node
      - {series: 'nccl_exporter_collector_up{instance="a:10128",collector="logs"}', values: 1 0x10}
      - {series: 'nccl_exporter_collector_expected{instance="a:10128",collector="logs"}', values: 1x11}
      - {series: 'nccl_exporter_collector_up{instance="a:10128",collector="nvml"}', values: '0x11'}
      - {series: 'nccl_exporter_collector_expected{instance="a:10128",collector="nvml"}', values: '0x11'}
    alert_rule_test:
      - {eval_time: 5m, alertname: NcclExporterBlind, exp_alerts: []}
      - eval_time: 6m
        alertname: NcclExporterBlind
        exp_alerts:
          - exp_labels: {node: a, collector: logs, severity: warning}
            exp_annotations:
              summary: The logs collector on a does not work
              description: What it would have seen raises no alert. `nccl-exporter doctor` on the node says why.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=32300
              dashboard_url: *dashboard

  - name: unread logs
    interval: 1m
    input_series: [*node, {series: 'nccl_exporter_log_unread_bytes{instance="a:10128"}', values: 4096x4 1073741824x15}]
    alert_rule_test:
      - {eval_time: 14m, alertname: NcclExporterBehind, exp_alerts: []}
      - eval_time: 15m
        alertname: NcclExporterBehind
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The exporter on a cannot keep up with the logs
              description: 1GiB are unread, so timeouts and failures are seen late.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=288755
              dashboard_url: *dashboard

  - name: input that is dropped, where that means blindness
    interval: 1m
    input_series:
      - *node
      - {series: 'nccl_exporter_dropped_total{instance="a:10128",collector="state",reason="too_many_jobs"}', values: 60+60x3 240x30}
      - {series: 'nccl_exporter_dropped_total{instance="a:10128",collector="logs",reason="parser_error"}', values: 0x9 1+1x20}
      - {series: 'nccl_exporter_dropped_total{instance="a:10128",collector="state",reason="internal_error"}', values: 0x9 1x20}
      - {series: 'nccl_exporter_dropped_total{instance="a:10128",collector="state",reason="old_job"}', values: 0+9x30}
    alert_rule_test:
      - eval_time: 3m
        alertname: NcclExporterDropsInput
        exp_alerts:
          - exp_labels: {node: a, collector: state, reason: too_many_jobs, severity: warning}
            exp_annotations:
              summary: 'The exporter on a turns input away: too_many_jobs'
              description: &dropped A job there could hang or fail with no alert. The exporter's log says what was dropped.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=114984
              dashboard_url: *dashboard
      - {eval_time: 13m, alertname: NcclExporterDropsInput, exp_alerts: []}
      - eval_time: 16m
        alertname: NcclExporterDropsInput
        exp_alerts:
          - exp_labels: {node: a, collector: logs, reason: parser_error, severity: warning}
            exp_annotations:
              summary: 'The exporter on a turns input away: parser_error'
              description: *dropped
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=114984
              dashboard_url: *dashboard

  - name: the settings are loaded
    interval: 1m
    alert_rule_test:
      - {eval_time: 10m, alertname: NcclSettingsMissing, exp_alerts: []}

  - name: the driver asks for a reset
    interval: 10s
    input_series:
      - {series: 'nccl_exporter_build_info{instance="a",node="a"}', values: 1x99}
      - {series: 'nccl_gpu_recovery_action_info{instance="a",gpu="3",uuid="GPU-a3",action="none"}', values: 1x5 stale}
      - {series: 'nccl_gpu_recovery_action_info{instance="a",gpu="3",uuid="GPU-a3",action="reset"}', values: _x6 1x9}
    alert_rule_test:
      - {eval_time: 30s, alertname: NcclGpuNeedsReset, exp_alerts: []}
      - eval_time: 90s
        alertname: NcclGpuNeedsReset
        exp_alerts:
          - exp_labels: {node: a, gpu: '3', uuid: GPU-a3, action: reset, severity: warning}
            exp_annotations:
              summary: The driver asks for reset of GPU 3 on a
              description: The GPU will not work as it should until that is done.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=818344
              dashboard_url: *dashboard
