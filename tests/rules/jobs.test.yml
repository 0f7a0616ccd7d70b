# promtool tests of the job warnings.
rule_files: [../../deploy/prometheus/*.rules.yml]
evaluation_interval: 1m
group_eval_order: [nccl-settings, nccl-nodes, nccl-stalls, nccl-jobs, nccl-performance]
tests:
  - name: a failure warns for ten minutes, and a termination not at all
    interval: 1m
    input_series:
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",cause="cuda_oom"}', values: _ 30x20}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",cause="terminated"}', values: '0x20'}
    alert_rule_test:
      - {eval_time: 0m, alertname: NcclJobFailed, exp_alerts: []}
      - eval_time: 1m
        alertname: NcclJobFailed
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning, cause: cuda_oom}
            exp_annotations:
              summary: 'Job ml/llama failed: cuda_oom'
              description: Its logs showed the failure at 1970-01-01 00:00:30 +0000 UTC. `nccl-exporter analyze` gives the evidence.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=664774
              dashboard_url: &dashboard http://localhost:3000/d/nccl-job?var-training_namespace=ml&var-training_job=llama
      - {eval_time: 11m, alertname: NcclJobFailed, exp_alerts: []}

  - name: never started
    interval: 1m
    input_series:
      - {series: 'nccl_job_start_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: '0x40'}
      - {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",state="starting"}', values: 8x31 stale}
    alert_rule_test:
      - {eval_time: 30m, alertname: NcclJobNeverStarted, exp_alerts: []}
      - eval_time: 31m
        alertname: NcclJobNeverStarted
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Job ml/llama has not started training
              description: Its ranks started 31m 0s ago, and some have made no progress yet.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=201458
              dashboard_url: *dashboard
      - {eval_time: 32m, alertname: NcclJobNeverStarted, exp_alerts: []}

  - name: idle, until a rank waits
    interval: 1m
    input_series:
      - &no_progress {series: 'nccl_job_last_progress_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: '0x40'}
      - {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",state="stuck"}', values: 8x40}
      - {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="waiting"}', values: _x33 8}
    alert_rule_test:
      - {eval_time: 31m, alertname: NcclJobIdle, exp_alerts: []}
      - eval_time: 32m
        alertname: NcclJobIdle
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Job ml/llama is idle
              description: It has made no progress for 32m 0s, and no rank waits for another.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=125761
              dashboard_url: *dashboard
      - {eval_time: 33m, alertname: NcclJobIdle, exp_alerts: []}

  - name: ranks that cannot be judged, or have ended, are not idle
    interval: 1m
    input_series:
      - *no_progress
      - {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",state="unknown"}', values: 8x40}
      - {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="exited"}', values: 8x40}
    alert_rule_test:
      - {eval_time: 40m, alertname: NcclJobIdle, exp_alerts: []}

  - name: a restart loop, not counted once for each node
    interval: 1m
    input_series:
      - {series: 'nccl_job_restarts_total{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 0 1 2 2 3}
      - {series: 'nccl_job_restarts_total{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: 0 1 2 2 3}
    alert_rule_test:
      - {eval_time: 3m, alertname: NcclJobRestartLoop, exp_alerts: []}
      - eval_time: 4m
        alertname: NcclJobRestartLoop
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Job ml/llama keeps restarting
              description: It restarted 3 times in the last hour.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=770361
              dashboard_url: *dashboard

  - name: a NaN loss
    interval: 1m
    input_series:
      - {series: 'nccl_training_last_nonfinite_loss_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: _ 30x20}
    alert_rule_test:
      - eval_time: 1m
        alertname: NcclLossNotFinite
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Job ml/llama logged a NaN or infinite loss
              description: The last one was at 1970-01-01 00:00:30 +0000 UTC.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=699833
              dashboard_url: *dashboard
      - {eval_time: 11m, alertname: NcclLossNotFinite, exp_alerts: []}

  - name: sockets beside InfiniBand
    interval: 1m
    input_series:
      - &sockets {series: 'nccl_transport_info{training_namespace="ml",training_job="llama",instance="a",node="a",transport="socket"}', values: 1x10}
      - &live {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 8x10}
      - &ports {series: 'nccl_node_infiniband_active_ports{instance="a"}', values: 4x10}
      - &world {series: 'nccl_world_size{training_namespace="ml",training_job="llama",instance="a"}', values: 16x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: NcclSocketFallback, exp_alerts: []}
      - eval_time: 5m
        alertname: NcclSocketFallback
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Job ml/llama uses sockets, not InfiniBand
              description: 'Its nodes have active RDMA ports, but NCCL chose TCP on: a.'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=824869
              dashboard_url: *dashboard

  - name: sockets on a node without InfiniBand
    interval: 1m
    input_series: [*sockets, *live, *world, {series: 'nccl_node_infiniband_active_ports{instance="a"}', values: '0x10'}]
    alert_rule_test:
      - {eval_time: 9m, alertname: NcclSocketFallback, exp_alerts: []}

  - name: sockets in a job on one node
    interval: 1m
    input_series: [*sockets, *live, *ports, {series: 'nccl_world_size{training_namespace="ml",training_job="llama",instance="a"}', values: 8x10}]
    alert_rule_test:
      - {eval_time: 9m, alertname: NcclSocketFallback, exp_alerts: []}

  - name: the rank that waits least is the straggler
    interval: 30s
    input_series:
      - &node {series: 'nccl_exporter_build_info{instance="b",node="b"}', values: 1x30}
      - &rank0 {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="a",rank="0"}', values: 100+15x30}
      - &rank1 {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="a",rank="1"}', values: 100+15x30}
      - &late {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="b",rank="2"}', values: 100+3x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: NcclRankStraggling, exp_alerts: []}
      - eval_time: 7m
        alertname: NcclRankStraggling
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, rank: '2', node: b, severity: warning}
            exp_annotations:
              summary: Rank 2 on b slows job ml/llama
              description: The other ranks lose about 40% of their time waiting for it.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=641226
              dashboard_url: *dashboard

  - name: the straggler's node says where it is late
    interval: 30s
    input_series:
      - *node
      - *rank0
      - *rank1
      - *late
      - &loader {series: 'nccl_rank_late_info{training_namespace="ml",training_job="llama",instance="b",rank="2",doing="waits for its DataLoader, whose worker is in data.py:88 in decode"}', values: 1x30}
    alert_rule_test:
      - eval_time: 7m
        alertname: NcclRankStraggling
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, rank: '2', node: b, severity: warning}
            exp_annotations:
              summary: Rank 2 on b slows job ml/llama
              description: |-
                It is late because it waits for its DataLoader, whose worker is in data.py:88 in decode.
                The other ranks lose about 40% of their time waiting for it.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=641226
              dashboard_url: *dashboard

  - name: a rank that is late for checkpoints, evaluation or compiling is no straggler
    interval: 30s
    input_series: [*node, *rank0, *rank1, *late, {series: 'nccl_rank_late_info{training_namespace="ml",training_job="llama",instance="b",rank="2"}', values: 0+0x30}]
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclRankStraggling, exp_alerts: []}

  - name: a heavy last stage is no straggler
    interval: 30s
    input_series:
      - *node
      - *rank0
      - *rank1
      - *late
      - &last_stage {series: 'nccl_rank_stage_info{training_namespace="ml",training_job="llama",instance="b",rank="2",stage="1"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclRankStraggling, exp_alerts: []}

  - name: a rank that is late within its stage is one
    interval: 30s
    input_series: [*node, *rank0, *rank1, *late, *last_stage, {series: 'nccl_rank_stage_info{training_namespace="ml",training_job="llama",instance="a",rank="1",stage="1"}', values: 1x30}]
    promql_expr_test:
      - expr: count by (rank) (ALERTS{alertname="NcclRankStraggling",alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{rank="2"}', value: 1}]

  - name: steps take a third longer, and a node knows why
    interval: 30s
    input_series:
      - &runs {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",state="running"}', values: 2x30}
      - &slower_a {series: 'nccl_job_slowdown_ratio{training_namespace="ml",training_job="llama",instance="a"}', values: 1.31x30}
      - &slower_b {series: 'nccl_job_slowdown_ratio{training_namespace="ml",training_job="llama",instance="b"}', values: 1.32x30}
      - *loader
      # Ranks that are spared have no words.
      - {series: 'nccl_rank_late_info{training_namespace="ml",training_job="llama",instance="a",rank="0"}', values: 0+0x30}
      - {series: 'nccl_rank_late_info{training_namespace="ml",training_job="llama",instance="a",rank="1"}', values: 0+0x30}
      - {series: 'nccl_job_slow_info{training_namespace="ml",training_job="llama",instance="b",reason="Rank 2 on b holds the others up"}', values: 1x6 stale}
    alert_rule_test:
      - {eval_time: 1m, alertname: NcclJobSlow, exp_alerts: []}
      - eval_time: 3m
        alertname: NcclJobSlow
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              <<: &slow
                summary: Steps of job ml/llama take 1.31 times as long as they did
                runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=104585
                dashboard_url: *dashboard
              description: |-
                Rank 2 on b holds the others up.
                See every rank: nccl-exporter inspect --prometheus '' 'ml/llama'
      - eval_time: 6m
        alertname: NcclJobSlow
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              <<: *slow
              description: |-
                On 1 of its ranks, the time is lost while the rank waits for its DataLoader, whose worker is in data.py:88 in decode.
                See every rank: nccl-exporter inspect --prometheus '' 'ml/llama'

  - name: one node knows that the job is slower because it evaluates
    interval: 30s
    input_series: [*runs, *slower_a, {series: 'nccl_job_slowdown_ratio{training_namespace="ml",training_job="llama",instance="b"}', values: 1x30}]
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclJobSlow, exp_alerts: []}

  - name: a job that does not run is not slow
    interval: 30s
    input_series: [*slower_a, *slower_b]
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclJobSlow, exp_alerts: []}

  - name: without timing every share is near 1, and the late host's is the one that is not
    interval: 30s
    input_series:
      - *node
      - &queued0 {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="a",rank="0"}', values: 100+29x30}
      - &queued1 {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="a",rank="1"}', values: 100+29x30}
      - {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="b",rank="2"}', values: 100+20x30}
    promql_expr_test:
      - expr: count by (rank) (ALERTS{alertname="NcclRankStraggling",alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{rank="2"}', value: 1}]

  - name: nor is a small difference near 1 a straggler
    interval: 30s
    input_series: [*node, *queued0, *queued1, {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="b",rank="2"}', values: 100+26x30}]
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclRankStraggling, exp_alerts: []}

  - name: a small difference is no straggler
    interval: 30s
    input_series: [*node, *rank0, *rank1, {series: 'nccl_rank_communication_seconds_total{training_namespace="ml",training_job="llama",instance="b",rank="2"}', values: 100+9x30}]
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclRankStraggling, exp_alerts: []}

  - name: a rank that writes a checkpoint is no straggler
    interval: 30s
    input_series: [*node, *rank0, *rank1, *late, {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="busy"}', values: 1x30}]
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclRankStraggling, exp_alerts: []}

  - name: latency four times the job's own history
    interval: 1m
    input_series:
      - &count {series: 'nccl_collective_duration_seconds_count{training_namespace="ml",training_job="llama",instance="a",op="all_reduce",size_class="1MiB",method="inspector"}', values: 100+100x80}
      - {series: 'nccl_collective_duration_seconds_sum{training_namespace="ml",training_job="llama",instance="a",op="all_reduce",size_class="1MiB",method="inspector"}', values: 1+1x50 55+4x29}
    alert_rule_test:
      - {eval_time: 60m, alertname: NcclCollectiveLatencyHigh, exp_alerts: []}
      - eval_time: 66m
        alertname: NcclCollectiveLatencyHigh
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, op: all_reduce, size_class: 1MiB, severity: warning}
            exp_annotations:
              summary: all_reduce is slow in job ml/llama
              description: At size 1MiB it takes 4.0 times the job's usual time.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=895115
              dashboard_url: *dashboard

  - name: latency is not judged against a few minutes of history
    interval: 1m
    input_series: [*count, {series: 'nccl_collective_duration_seconds_sum{training_namespace="ml",training_job="llama",instance="a",op="all_reduce",size_class="1MiB",method="inspector"}', values: 1+1x15 20+4x60}]
    alert_rule_test:
      - {eval_time: 35m, alertname: NcclCollectiveLatencyHigh, exp_alerts: []}

  - name: a job that opted out gets no warning
    interval: 1m
    input_series:
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: '0x10'}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",cause="cuda_oom"}', values: '0x10'}
      - {series: 'nccl_training_last_nonfinite_loss_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: '0x10'}
      - {series: 'nccl_job_restarts_total{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 0+1x10}
      - *sockets
      - *live
      - *ports
      - *world
    promql_expr_test:
      - {expr: ALERTS, eval_time: 8m, exp_samples: []}

  - name: two world sizes under one name
    interval: 10s
    input_series:
      - {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 4x99}
      - {series: 'nccl_world_size{training_namespace="ml",training_job="llama",instance="a"}', values: 16x99}
      - {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: 4x99}
      - {series: 'nccl_world_size{training_namespace="ml",training_job="llama",instance="b"}', values: 16x5 4x93}
    alert_rule_test:
      - {eval_time: 2m, alertname: NcclJobNameShared, exp_alerts: []}
      - eval_time: 4m
        alertname: NcclJobNameShared
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Several jobs share the name ml/llama
              description: A rank number is in use twice, or the world sizes differ. In a stall no rank can be named.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=210507
              dashboard_url: *dashboard

  - name: a job is unwatched only if none of its nodes can see a hang
    interval: 1m
    input_series:
      - {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 4x40}
      - {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: 4x40}
      - {series: 'nccl_job_unwatched_info{training_namespace="ml",training_job="llama",instance="a",node="a",reason="no_log"}', values: _x20 1x20}
      - {series: 'nccl_job_unwatched_info{training_namespace="ml",training_job="llama",instance="b",node="b",reason="no_log"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: NcclJobUnwatched, exp_alerts: []}
      - eval_time: 37m
        alertname: NcclJobUnwatched
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, reason: no_log, severity: warning}
            exp_annotations:
              summary: A hang of job ml/llama would not be seen
              description: The reason is no_log. Launch it with `nccl-exporter run --`. `nccl-exporter status` on one of its nodes tells what else would help.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=521368
              dashboard_url: *dashboard

  - name: a recorder that cannot be read gives one warning for the job, with the version and the reason
    interval: 1m
    input_series:
      - {series: 'nccl_recorder_unreadable_info{training_namespace="ml",training_job="llama",instance="a",node="a",torch="2.19.0+cu140",reason="unknown_shape"}', values: 1x10}
      - {series: 'nccl_recorder_unreadable_info{training_namespace="ml",training_job="llama",instance="b",node="b",torch="2.19.0+cu140",reason="unknown_shape"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 1m, alertname: NcclRecorderUnreadable, exp_alerts: []}
      - eval_time: 4m
        alertname: NcclRecorderUnreadable
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, torch: 2.19.0+cu140, reason: unknown_shape, severity: warning}
            exp_annotations:
              summary: Job ml/llama has no sequence numbers on PyTorch 2.19.0+cu140
              description: The probe cannot read the recorder of PyTorch 2.19.0+cu140 (unknown_shape), because it reads in a shape that this release does not know. A hang may page late, or name nobody. `nccl-exporter status` on its nodes has the details.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=642218
              dashboard_url: *dashboard

  - name: a debugger warns after half an hour, and the timeout that it causes pages nobody
    interval: 1m
    input_series:
      - {series: 'nccl_excused_seconds{training_namespace="ml",training_job="llama",instance="a",node="a",rank="0",reason="debugger"}', values: 0+60x32 stale}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b"}', values: _x33 1950x9}
    promql_expr_test:
      - expr: count by (severity, follows) (ALERTS{alertname="NcclWatchdogTimeout"})
        eval_time: 40m
        exp_samples: [{labels: '{severity="info",follows="debugger"}', value: 1}]
    alert_rule_test:
      - {eval_time: 30m, alertname: NcclJobInDebugger, exp_alerts: []}
      - eval_time: 31m
        alertname: NcclJobInDebugger
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Job ml/llama is left in a debugger
              description: It has held its GPUs for 31m 0s. The prompt is on rank 0, on a.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=581171
              dashboard_url: *dashboard

  - name: a wait for input warns once it is over ten minutes, and twice the longest before
    interval: 1m
    input_series:
      - {series: 'nccl_excused_seconds{training_namespace="ml",training_job="llama",instance="a",node="a",rank="0",reason="input",frame="serve.py:9 in main"}', values: 0+60x20}
      - {series: 'nccl_excused_seconds{training_namespace="ml",training_job="llama",instance="a",node="a",rank="0",reason="usual_wait"}', values: 0+60x12 stale}
      - {series: 'nccl_feed_wait_left_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 43200-60x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: NcclJobAwaitingInput, exp_alerts: []}
      - eval_time: 13m
        alertname: NcclJobAwaitingInput
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning}
            exp_annotations:
              summary: Job ml/llama has had no input for long
              description: It has waited for 13m 0s, which is over twice as long as ever before. Rank 0 on a awaits input at serve.py:9 in main.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=189282
              dashboard_url: *dashboard
