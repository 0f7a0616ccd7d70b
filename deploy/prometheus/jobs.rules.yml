# Jobs that failed, do nothing, or run badly. None of these pages. Needs the other rule files.
groups:
  - name: nccl-jobs
    interval: 30s
    rules:
      # On the timestamp, because a restarted exporter counts old log lines again.
      # A timeout has an alert of its own.
      - alert: NcclJobFailed
        expr: |
          max by (cluster, training_namespace, training_job, cause) (nccl_last_failure_timestamp_seconds{cause!="terminated"})
          > time() - scalar(max(nccl_setting:log_event_seconds))
          unless (
            max by (cluster, training_namespace, training_job, cause) (nccl_last_failure_timestamp_seconds{cause="collective_timeout"})
            and on (cluster, training_namespace, training_job) nccl_last_timeout_timestamp_seconds
          )
          unless on (cluster, training_namespace, training_job) nccl_job:muted:info
        labels:
          severity: warning
        annotations:
          summary: 'Job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} failed: {{ $labels.cause }}'
          description: Its logs showed the failure at {{ humanizeTimestamp $value }}. `nccl-exporter analyze` gives the evidence.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#nccljobfailed'
          dashboard_url: &job_dashboard |-
            {{ range query "topk(1, nccl_setting:grafana_url)" }}{{ .Labels.url }}{{ end }}/d/nccl-job
            {{- "" }}?var-training_namespace={{ urlquery $labels.training_namespace }}&var-training_job={{ urlquery $labels.training_job }}

      - alert: NcclJobNeverStarted
        expr: |
          time() - nccl_job:start_timestamp_seconds:max > scalar(max(nccl_setting:startup_seconds))
          and on (cluster, training_namespace, training_job) nccl_job:ranks:sum{state="starting"}
          unless on (cluster, training_namespace, training_job) (nccl_job:ranks:sum{state="running"} or nccl_job:muted:info)
        labels:
          severity: warning
        annotations:
          summary: Job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} has not started training
          description: Its ranks started {{ humanizeDuration $value }} ago, and some have made no progress yet.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#nccljobneverstarted'
          dashboard_url: *job_dashboard

      - alert: NcclJobIdle
        expr: |
          time() - nccl_job:last_progress_timestamp_seconds:max > scalar(max(nccl_setting:idle_seconds))
          and on (cluster, training_namespace, training_job) nccl_job:ranks:sum{state=~"busy|stuck|unresponsive"}
          unless on (cluster, training_namespace, training_job) (
            nccl_job:ranks:sum{state=~"starting|running|waiting|terminating"} or nccl_job:muted:info
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} is idle
          description: It has made no progress for {{ humanizeDuration $value }}, and no rank waits for another.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#nccljobidle'
          dashboard_url: *job_dashboard

      # Subtracted by hand, because increase() extrapolates two restarts into three.
      - alert: NcclJobRestartLoop
        expr: |
          max by (cluster, training_namespace, training_job) (nccl_job_restarts_total - min_over_time(nccl_job_restarts_total[1h]))
          >= scalar(max(nccl_setting:restarts_per_hour))
          unless nccl_job:muted:info
        keep_firing_for: 10m
        labels:
          severity: warning
        annotations:
          summary: Job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} keeps restarting
          description: It restarted {{ $value }} times in the last hour.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#nccljobrestartloop'
          dashboard_url: *job_dashboard

      - alert: NcclLossNotFinite
        expr: |
          max by (cluster, training_namespace, training_job) (nccl_training_last_nonfinite_loss_timestamp_seconds)
          > time() - scalar(max(nccl_setting:log_event_seconds))
          unless nccl_job:muted:info
        labels:
          severity: warning
        annotations:
          summary: Job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} logged a NaN or infinite loss
          description: The last one was at {{ humanizeTimestamp $value }}.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#nccllossnotfinite'
          dashboard_url: *job_dashboard

      # A job that fits on one node sends nothing over the network, whichever NCCL chose.
      - alert: NcclSocketFallback
        expr: |
          group by (cluster, training_namespace, training_job) (
            nccl_transport_info{transport="socket"}
            and on (cluster, instance) nccl_node_infiniband_active_ports > 0
            and on (cluster, training_namespace, training_job, node) (
              (nccl_job_live_ranks > 0) < on (cluster, training_namespace, training_job) group_left () nccl_job:world_size:max
            )
          )
          unless nccl_job:muted:info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }} uses sockets, not InfiniBand
          description: |-
            {{- $job := printf "cluster=%q,training_namespace=%q,training_job=%q" $labels.cluster $labels.training_namespace $labels.training_job -}}
            Its nodes have active RDMA ports, but NCCL chose TCP on:
            {{- range $i, $_ := printf `group by (node) (nccl_transport_info{%s,transport="socket"})` $job | query | sortByLabel "node" }}
              {{- if lt $i 8 }}{{ if $i }},{{ end }} {{ .Labels.node }}{{ end }}
            {{- end }}.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclsocketfallback'
          dashboard_url: *job_dashboard

  - name: nccl-performance
    interval: 1m
    rules:
      - record: nccl_job:communication_ratio:median
        expr: quantile by (cluster, training_namespace, training_job) (0.5, rate(nccl_rank_communication_seconds_total[2m]))

      # The rank that arrives last waits least. Several are kept, as a slow node makes all its ranks late.
      - record: nccl_rank:communication_ratio:bottom8
        expr: |
          min by (cluster, training_namespace, training_job, rank, instance) (
            bottomk by (cluster, training_namespace, training_job) (8, rate(nccl_rank_communication_seconds_total[2m]))
          )

      # It communicates for under half as long as the median rank, or does other things for over twice as long.
      # The second finds a late host on NCCL without timing, where queueing keeps every rank's share near 1.
      # Only while every rank runs: a checkpoint or a stall looks like an extreme straggler.
      - alert: NcclRankStraggling
        expr: |
          max by (cluster, training_namespace, training_job, rank, node) (
            (
              nccl_job:communication_ratio:median
              - on (cluster, training_namespace, training_job) group_right () nccl_rank:communication_ratio:bottom8
              >= scalar(max(nccl_setting:straggler_gap_ratio))
              and (
                2 * nccl_rank:communication_ratio:bottom8
                < on (cluster, training_namespace, training_job) group_left () nccl_job:communication_ratio:median
                or 1 - nccl_rank:communication_ratio:bottom8
                > on (cluster, training_namespace, training_job) group_left () 2 * (1 - nccl_job:communication_ratio:median)
              )
            )
            * on (cluster, instance) group_left (node) nccl_exporter:node:info
          )
          unless on (cluster, training_namespace, training_job) (nccl_job:ranks:sum{state!~"running|exited"} or nccl_job:muted:info)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Rank {{ $labels.rank }} on {{ $labels.node }} slows job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }}
          description: The median rank spends {{ humanizePercentage $value }} more of its time with a collective unfinished than this one.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclrankstraggling'
          dashboard_url: *job_dashboard

      - record: nccl_job:collective_duration_seconds:mean5m
        expr: |
          sum by (cluster, training_namespace, training_job, op, size_class, method) (rate(nccl_collective_duration_seconds_sum[5m]))
          / (sum by (cluster, training_namespace, training_job, op, size_class, method) (rate(nccl_collective_duration_seconds_count[5m])) > 0)

      # The baseline needs half an hour of history, and leaves out the minutes being judged.
      # The method watchdog_poll measures mostly queueing, which a slow kernel lengthens too.
      - alert: NcclCollectiveLatencyHigh
        expr: |
          max by (cluster, training_namespace, training_job, op, size_class) (
            nccl_job:collective_duration_seconds:mean5m{method!="watchdog_poll"}
            / (quantile_over_time(0.5, nccl_job:collective_duration_seconds:mean5m[6h] offset 15m) > 0)
            and count_over_time(nccl_job:collective_duration_seconds:mean5m[6h] offset 15m) >= 30
          )
          >= scalar(max(nccl_setting:latency_factor))
          unless on (cluster, training_namespace, training_job) nccl_job:muted:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.op }} is slow in job {{ with $labels.training_namespace }}{{ . }}/{{ end }}{{ $labels.training_job }}'
          description: At size {{ $labels.size_class }} it takes {{ printf "%.1f" $value }} times the job's usual time.
          runbook_url: '{{ range query "topk(1, nccl_setting:runbook_url)" }}{{ .Labels.url }}{{ end }}#ncclcollectivelatencyhigh'
          dashboard_url: *job_dashboard
