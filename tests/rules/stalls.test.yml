# promtool tests. The job has ranks 0-7 on node a and 8-15 on node b. It started at -1000 s and stopped at -10 s.
rule_files: [../../deploy/prometheus/*.rules.yml]
evaluation_interval: 10s
group_eval_order: [nccl-settings, nccl-nodes, nccl-stalls, nccl-jobs, nccl-performance]
tests:
  - name: a stuck rank pages once it is confirmed, with everything that is known
    interval: 10s
    input_series:
      - &world {series: 'nccl_world_size{training_namespace="ml",training_job="llama",instance="a"}', values: 16x99}
      - &a_start {series: 'nccl_job_start_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: -1000x99}
      - &b_start {series: 'nccl_job_start_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: -1000x99}
      - &a_ranks {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",state="waiting"}', values: 8x99}
      - &b_ranks {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="stuck"}', values: 8x99}
      - &waiting {series: 'nccl_waiting_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",op="all_reduce",basis="probe"}', values: 8x99}
      - &since {series: 'nccl_stall_start_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: -10x99}
      - &timeout {series: 'nccl_stall_timeout_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 600x99}
      - &awaited {series: 'nccl_awaited_seqnum{training_namespace="ml",training_job="llama",instance="a",node="a",group="0"}', values: 812x99}
      - &stuck {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="stuck",basis="probe",fault="job",frame="train.py:42 in load"}', values: 1x99}
      - &behind {series: 'nccl_halted_seqnum{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",group="0",state="stuck"}', values: 811x99}
      - {series: 'nccl_rank_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",training_pod="llama-1",uuid="GPU-b2"}', values: 1x99}
      - {series: 'nccl_gpu_info{instance="b",gpu="2",uuid="GPU-b2"}', values: 1x99}
      - {series: 'nccl_stall_threshold_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 10x99}
    alert_rule_test:
      - {eval_time: 10s, alertname: NcclJobStalled, exp_alerts: []}
      - {eval_time: 10s, alertname: NcclRankStalled, exp_alerts: []}
      - eval_time: 20s
        alertname: NcclJobStalled
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: critical, fault: job}
            exp_annotations:
              summary: 'Job ml/llama is stalled: rank 10 on b is stuck'
              suspect_ranks: '10'
              suspect_nodes: b
              description: |-
                Rank 10 on b, pod llama-1, GPU 2 (GPU-b2): stuck at train.py:42 in load.
                Waiting: 8 in all_reduce.
                The watchdog fires in 9m 30s.
                Threshold: 10s without progress. Set NCCL_EXPORTER_STALL_AFTER in the job to allow more.
                GPUs idle: 16.
                The fault looks like the job's.
                See every rank: nccl-exporter inspect --prometheus '' 'ml/llama'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=179111
              dashboard_url: http://localhost:3000/d/nccl-job?var-training_namespace=ml&var-training_job=llama&from=-3580000&to=20000
      - eval_time: 20s
        alertname: NcclRankStalled
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: info, rank: '10', node: b}
            exp_annotations:
              summary: Rank 10 on b holds up job ml/llama
              description: 'State: stuck, at train.py:42 in load. Evidence: probe.'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=777128
              dashboard_url: &dashboard http://localhost:3000/d/nccl-job?var-training_namespace=ml&var-training_job=llama

  - name: one of a batch's peers is named when every other rank waits
    interval: 10s
    input_series:
      - *world
      - *a_ranks
      - *waiting
      - *since
      - *stuck
      - &batch_peer {series: 'nccl_awaited_batch_peer{training_namespace="ml",training_job="llama",instance="a",node="a",rank="10"}', values: 1x99}
      - {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="waiting"}', values: 7x99}
    promql_expr_test:
      - expr: count by (rank) (nccl_rank:suspect:info)
        eval_time: 20s
        exp_samples: [{labels: '{rank="10"}', value: 1}]

  - name: and not when another may be the late one
    interval: 10s
    input_series:
      [*world, *a_ranks, *waiting, *since, *stuck, *batch_peer,
       {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="waiting"}', values: 6x99}]
    promql_expr_test:
      - {expr: 'nccl_rank:suspect:info', eval_time: 60s, exp_samples: []}

  - name: suspects are listed in numeric order, and a halted rank that nobody awaits is not one
    interval: 10s
    input_series:
      [*world, *a_ranks, *b_ranks, *waiting, *since, *awaited, *stuck, *behind,
       {series: 'nccl_awaited_peer{training_namespace="ml",training_job="llama",instance="a",node="a",rank="9"}', values: 1x99},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="9",state="unresponsive",basis="probe",fault="infrastructure"}', values: 1x99},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="8",state="stuck",basis="probe",fault="job"}', values: 1x99},
       {series: 'nccl_halted_seqnum{training_namespace="ml",training_job="llama",instance="b",node="b",rank="8",group="0",state="stuck"}', values: 812x99}]
    alert_rule_test:
      - eval_time: 20s
        alertname: NcclJobStalled
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: critical, fault: infrastructure}
            exp_annotations:
              summary: 'Job ml/llama is stalled: 2 ranks hold it up'
              suspect_ranks: '9,10'
              suspect_nodes: b
              description: |-
                Rank 10 on b: stuck at train.py:42 in load.
                Rank 9 on b: unresponsive.
                Waiting: 8 in all_reduce.
                The watchdog fires in 9m 30s (timeout assumed).
                GPUs idle: 16.
                The fault looks like the infrastructure's.
                See every rank: nccl-exporter inspect --prometheus '' 'ml/llama'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=179111
              dashboard_url: http://localhost:3000/d/nccl-job?var-training_namespace=ml&var-training_job=llama&from=-3580000&to=20000

  - name: a lost node is named as unreachable, and no rank is blamed
    interval: 10s
    input_series:
      [*world, *a_ranks, *waiting, *since, *timeout, *awaited,
       &b_lost {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: 8 stale},
       &b_exporter_lost {series: 'nccl_exporter_build_info{instance="b",node="b"}', values: 1 stale}]
    alert_rule_test:
      - {eval_time: 60s, alertname: NcclRanksUnreachable, exp_alerts: []}
      - eval_time: 70s
        alertname: NcclRanksUnreachable
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: warning, node: b}
            exp_annotations:
              summary: Node b of job ml/llama is unreachable
              description: 'Ranks that were alive on it: 8. The node is down, or only its exporter is.'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=771980
              dashboard_url: *dashboard
      - {eval_time: 90s, alertname: NcclJobStalled, exp_alerts: []}
      - eval_time: 100s
        alertname: NcclJobStalled
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: critical, fault: infrastructure}
            exp_annotations:
              summary: 'Job ml/llama is stalled: no rank can be named'
              suspect_ranks: ''
              suspect_nodes: ''
              description: |-
                No rank can be named. Ranks: 8 waiting, 8 not seen.
                Unreachable: b.
                Waiting: 8 in all_reduce.
                The watchdog fires in 8m 10s.
                GPUs idle: 16.
                The fault looks like the infrastructure's.
                See every rank: nccl-exporter inspect --prometheus '' 'ml/llama'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=179111
              dashboard_url: http://localhost:3000/d/nccl-job?var-training_namespace=ml&var-training_job=llama&from=-3500000&to=100000

  - name: a lost exporter under a healthy job pages nobody
    interval: 10s
    input_series: [*world, *b_lost, *b_exporter_lost, &a_running {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",state="running"}', values: 8x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 10m, exp_samples: []}

  - name: a finished job is not unreachable when its node goes
    interval: 10s
    input_series: [*b_exporter_lost, {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: 8 0 stale}]
    alert_rule_test:
      - {eval_time: 5m, alertname: NcclRanksUnreachable, exp_alerts: []}

  - name: a job that moved to other nodes is not unreachable
    interval: 10s
    input_series: [*world, *b_lost, *b_exporter_lost, {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",state="running"}', values: 16x99}]
    alert_rule_test:
      - {eval_time: 5m, alertname: NcclRanksUnreachable, exp_alerts: []}

  - name: a busy suspect pages at half the timeout
    interval: 10s
    input_series:
      [*waiting, *since, *timeout, *awaited, *behind,
       &busy {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="busy",basis="probe",fault="job"}', values: 1x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 280s, exp_samples: []}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 290s, exp_samples: [{labels: '{fault="job"}', value: 1}]}
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 290s, exp_samples: [{labels: '{rank="10"}', value: 1}]}

  - name: a checkpoint that looks stuck for one scrape does not page
    interval: 10s
    input_series:
      [*waiting, *since, *timeout, *awaited, *behind,
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="busy",basis="probe",fault="job"}', values: 1x5 stale _ 1x20},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="stuck",basis="probe",fault="job"}', values: _x6 1 1 stale}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 100s, exp_samples: []}

  - name: passive evidence pages at half the assumed timeout
    interval: 10s
    input_series:
      [*since, {series: 'nccl_waiting_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",op="unknown",basis="passive"}', values: 8x99},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="stuck",basis="passive",fault="job"}', values: 1x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 280s, exp_samples: []}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 290s, exp_samples: [{labels: '{fault="job"}', value: 1}]}
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 290s, exp_samples: [{labels: '{rank="10"}', value: 1}]}

  - name: waiting for a rank that is still starting pages at half the timeout
    interval: 10s
    input_series: [*waiting, *since, *timeout, {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="starting"}', values: 1x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 280s, exp_samples: []}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 290s, exp_samples: [{labels: '{fault="unknown"}', value: 1}]}

  - name: halted ranks that nobody waits for never page
    interval: 10s
    input_series: [*world, *b_ranks, *stuck, *behind]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 15m, exp_samples: []}

  - name: a job that opted out does not page
    interval: 10s
    input_series:
      [*waiting, *since, *awaited, *stuck, *behind, {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: '0x99'},
       {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: _x59 590x39}]
    promql_expr_test:
      - {expr: ALERTS, eval_time: 11m, exp_samples: []}

  - name: a job that is being preempted does not page
    interval: 10s
    input_series:
      [*waiting, *since, *awaited, {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="terminating"}', values: 8x99},
       {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: _x59 590x39}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 9m, exp_samples: []}
      - {expr: 'count by (severity) (ALERTS{alertname="NcclWatchdogTimeout"})', eval_time: 11m, exp_samples: [{labels: '{severity="info"}', value: 1}]}

  - name: a suspect is not named before its node is scraped again
    interval: 10s
    input_series:
      [*waiting, *since, *awaited, *behind,
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="stuck",basis="probe",fault="job"}', values: 1 _x5 1}]
    promql_expr_test:
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 50s, exp_samples: []}
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 60s, exp_samples: [{labels: '{rank="10"}', value: 1}]}

  - name: only the first exit since the latest start is a suspect
    interval: 10s
    input_series:
      [*world, *a_start, *b_start, *a_ranks, *b_ranks, *waiting, *since, *awaited, *behind,
       &exit {series: 'nccl_rank_exit_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10"}', values: -9x99},
       &exited {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="exited",basis="probe",fault="job"}', values: 1x99},
       {series: 'nccl_rank_exit_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",node="b",rank="11"}', values: -7x99},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="11",state="exited",basis="probe",fault="job"}', values: 1x99},
       {series: 'nccl_halted_seqnum{training_namespace="ml",training_job="llama",instance="b",node="b",rank="11",group="0",state="exited"}', values: 811x99},
       {series: 'nccl_rank_exit_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",node="b",rank="12"}', values: -2000x99},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="12",state="exited",basis="probe",fault="job"}', values: 1x99},
       {series: 'nccl_halted_seqnum{training_namespace="ml",training_job="llama",instance="b",node="b",rank="12",group="0",state="exited"}', values: 3x99}]
    promql_expr_test:
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 20s, exp_samples: [{labels: '{rank="10"}', value: 1}]}

  - name: an exit is not blamed while an earlier one may be out of sight
    interval: 10s
    input_series: [*world, *b_start, *a_ranks, *waiting, *since, *awaited, *behind, *exit, *exited]
    promql_expr_test:
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 100s, exp_samples: []}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 100s, exp_samples: [{labels: '{fault="unknown"}', value: 1}]}

  - name: nor when another node had one at almost the same time
    interval: 10s
    input_series:
      [*b_start, *waiting, *since, *awaited, *behind, *exit, *exited,
       {series: 'nccl_rank_exit_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a",rank="3"}', values: -8.5x99}]
    promql_expr_test:
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 100s, exp_samples: []}

  - name: unless it was a SIGKILL, which no peer's death causes
    interval: 10s
    input_series:
      [*world, *b_start, *a_ranks, *waiting, *since, *awaited, *behind, *exit, *exited,
       {series: 'nccl_rank_exit_code{training_namespace="ml",training_job="llama",instance="b",rank="10"}', values: -9x99}]
    promql_expr_test:
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 20s, exp_samples: [{labels: '{rank="10"}', value: 1}]}

  - name: a rank left over from an earlier attempt is not blamed
    interval: 10s
    input_series:
      [*b_start, *waiting, *since, *awaited, *stuck, *behind,
       &b_earlier {series: 'nccl_job_last_progress_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: -500x99},
       &a_restarted {series: 'nccl_job_start_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: -400x99}]
    promql_expr_test:
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 100s, exp_samples: []}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 100s, exp_samples: [{labels: '{fault="unknown"}', value: 1}]}

  - name: waiters left over from an earlier attempt do not page a job that runs
    interval: 10s
    input_series:
      [*b_start, *b_earlier, *a_restarted, *a_running,
       {series: 'nccl_job_last_progress_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 0+10x99},
       {series: 'nccl_waiting_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",op="all_reduce",basis="probe"}', values: 8x99},
       {series: 'nccl_stall_start_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: -500x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 5m, exp_samples: []}

  - name: an earlier attempt that was preempted does not silence this one
    interval: 10s
    input_series:
      [*a_restarted, *waiting, *since,
       {series: 'nccl_job_ranks{training_namespace="ml",training_job="llama",instance="b",node="b",state="terminating"}', values: 8x99},
       {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: '0x99'},
       {series: 'nccl_rank_exit_timestamp_seconds{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10"}', values: -500x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 100s, exp_samples: [{labels: '{fault="unknown"}', value: 1}]}

  - name: one node's own verdict names nobody
    interval: 10s
    input_series:
      [*waiting, *since,
       {series: 'nccl_stall_suspect_info{training_namespace="ml",training_job="llama",instance="a",node="a",rank="3",cause="mismatch"}', values: 1x99},
       {series: 'nccl_stall_suspect_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="9",cause="exited"}', values: 1x99}]
    promql_expr_test:
      - {expr: 'count by (rank) (nccl_rank:suspect:info)', eval_time: 20s, exp_samples: []}

  - name: a GPU fault on a waiting node makes a nameless stall the infrastructure's
    interval: 10s
    input_series:
      [*waiting, *since,
       {series: 'nccl_exporter_build_info{instance="a",node="a"}', values: 1x99},
       {series: 'nccl_gpu_trouble{instance="a",gpu="1",uuid="GPU-a1",kind="lost"}', values: 1x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 100s, exp_samples: [{labels: '{fault="infrastructure"}', value: 1}]}

  - name: the page keeps its labels through a failed scrape and a change of fault
    interval: 10s
    input_series:
      [*waiting, *since, *awaited, *behind,
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="stuck",basis="probe",fault="job"}', values: 1x4 stale},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="unresponsive",basis="probe",fault="infrastructure"}', values: _x7 1x90}]
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="NcclJobStalled"}[1h])
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="NcclJobStalled",alertstate="firing",namespace="ml",training_namespace="ml",training_job="llama",fault="job",severity="critical"}', value: 29}

  - name: the timeout that follows a paged stall does not page, and a later one does
    interval: 10s
    input_series:
      [*awaited, *behind, *since,
       {series: 'nccl_waiting_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",op="all_reduce",basis="probe"}', values: 8x9 stale},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",state="stuck",basis="probe",fault="job"}', values: 1x9 stale},
       {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: _x10 95x39 500x20}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 100s, exp_samples: [{labels: '{fault="job"}', value: 1}]}
      - {expr: 'count by (severity) (ALERTS{alertname="NcclWatchdogTimeout"})', eval_time: 100s, exp_samples: [{labels: '{severity="info"}', value: 1}]}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 5m, exp_samples: []}
      - {expr: 'count by (severity) (ALERTS{alertname="NcclWatchdogTimeout"})', eval_time: 5m, exp_samples: [{labels: '{severity="info"}', value: 1}]}
      - {expr: 'count by (severity) (ALERTS{alertname="NcclWatchdogTimeout"})', eval_time: 9m, exp_samples: [{labels: '{severity="critical"}', value: 1}]}

  - name: a stall whose timeout paged first does not page again
    interval: 10s
    input_series:
      [*waiting, *since, *awaited, *stuck, *behind,
       {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: -1x99}]
    promql_expr_test:
      - {expr: 'count by (severity) (ALERTS{alertname="NcclWatchdogTimeout"})', eval_time: 1m, exp_samples: [{labels: '{severity="critical"}', value: 1}]}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 1m, exp_samples: []}

  - name: a stall after the restart that followed a timeout pages
    interval: 10s
    input_series:
      [*waiting, *since, *awaited, *stuck, *behind,
       {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: -200x99}]
    promql_expr_test:
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 20s, exp_samples: [{labels: '{fault="job"}', value: 1}]}

  - name: a logged timeout pages for ten minutes
    interval: 10s
    input_series:
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: _x6 55x99}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",cause="collective_timeout"}', values: _x6 55x99}
      - {series: 'nccl_failure_suspect_info{training_namespace="ml",training_job="llama",instance="a",rank="0",cause="collective_timeout"}', values: _x6 1x99}
      - {series: 'nccl_watchdog_timeouts_total{training_namespace="ml",training_job="llama",instance="a",rank="0"}', values: '0x99'}
      - {series: 'nccl_watchdog_timeouts_total{training_namespace="ml",training_job="llama",instance="a",rank="1"}', values: _x6 1x99}
    alert_rule_test:
      - {eval_time: 50s, alertname: NcclWatchdogTimeout, exp_alerts: []}
      - eval_time: 60s
        alertname: NcclWatchdogTimeout
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: critical}
            exp_annotations:
              summary: A collective timed out in job ml/llama
              description: |-
                Ranks that logged a timeout: 1.
                Cause in the logs: collective_timeout.
                Suspect ranks: 0.
                A rank that logs a timeout was waiting, and is rarely the cause.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=892459
              dashboard_url: http://localhost:3000/d/nccl-job?var-training_namespace=ml&var-training_job=llama&from=-3540000&to=60000
      - {eval_time: 2m, alertname: NcclJobFailed, exp_alerts: []}
      - {eval_time: 11m, alertname: NcclWatchdogTimeout, exp_alerts: []}

  - name: an old timeout that a restarted exporter reads again does not page
    interval: 10s
    input_series:
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a"}', values: -3600x99}
      - {series: 'nccl_watchdog_timeouts_total{training_namespace="ml",training_job="llama",instance="a",rank="1"}', values: 0 1x99}
    alert_rule_test:
      - {eval_time: 30s, alertname: NcclWatchdogTimeout, exp_alerts: []}

  - name: most of a job is never named
    interval: 10s
    input_series:
      [*waiting, *since, *awaited, *stuck, *behind,
       {series: 'nccl_world_size{training_namespace="ml",training_job="llama",instance="a"}', values: 4x9 3x9},
       {series: 'nccl_halted_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="9",state="stuck",basis="passive",fault="job"}', values: 1x99}]
    promql_expr_test:
      - {expr: 'count by (training_job) (nccl_rank:suspect:info)', eval_time: 50s, exp_samples: [{labels: '{training_job="llama"}', value: 2}]}
      - {expr: 'nccl_rank:suspect:info', eval_time: 150s, exp_samples: []}

  - name: a failed transfer is shown with both of its ends, and names nobody
    interval: 10s
    input_series:
      [*waiting, *since, *timeout,
       {series: 'nccl_failed_link_timestamp_seconds{training_namespace="ml",training_job="llama",instance="a",node="a",peer="192.0.2.7",adapter="mlx5_3"}', values: 5x99}]
    alert_rule_test:
      - eval_time: 100s
        alertname: NcclJobStalled
        exp_alerts:
          - exp_labels: {namespace: ml, training_namespace: ml, training_job: llama, severity: critical, fault: unknown}
            exp_annotations:
              summary: 'Job ml/llama is stalled: no rank can be named'
              suspect_ranks: ''
              suspect_nodes: ''
              description: |-
                No rank can be named.
                Node a logged a failed transfer with 192.0.2.7 on mlx5_3.
                Waiting: 8 in all_reduce.
                The watchdog fires in 8m 10s.
                Whose fault it is cannot be told.
                See every rank: nccl-exporter inspect --prometheus '' 'ml/llama'
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=179111
              dashboard_url: http://localhost:3000/d/nccl-job?var-training_namespace=ml&var-training_job=llama&from=-3500000&to=100000

  - name: seven against five names nobody, though one node sees seven against one and others wait elsewhere first
    interval: 10s
    input_series:
      - *waiting
      - *since
      - {series: 'nccl_sign_ranks{training_namespace="ml",training_job="llama",instance="a",node="a",sign="waiting"}', values: 8x99}
      - {series: 'nccl_stall_suspect_info{training_namespace="ml",training_job="llama",instance="a",node="a",rank="7",cause="mismatch"}', values: 1x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="0",collective="9 of group 0",place="first",op="all_reduce"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="1",collective="9 of group 0",place="first",op="all_reduce"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="2",collective="9 of group 0",place="first",op="all_reduce"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="3",collective="9 of group 0",place="first",op="all_reduce"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="4",collective="9 of group 0",place="first",op="all_reduce"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="5",collective="9 of group 0",place="first",op="all_reduce"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="6",collective="9 of group 0",place="first",op="all_reduce"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="a",node="a",rank="7",collective="9 of group 0",place="first",op="broadcast"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="b",node="b",rank="8",collective="9 of group 0",place="later",op="broadcast"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="b",node="b",rank="9",collective="9 of group 0",place="later",op="broadcast"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10",collective="9 of group 0",place="later",op="broadcast"}', values: 12x99}
      - {series: 'nccl_waiting_call_group_size{training_namespace="ml",training_job="llama",instance="b",node="b",rank="11",collective="9 of group 0",place="later",op="broadcast"}', values: 12x99}
    promql_expr_test:
      - {expr: 'nccl_rank:suspect:info', eval_time: 60s, exp_samples: []}
      - {expr: 'count by (fault) (ALERTS{alertname="NcclJobStalled"})', eval_time: 20s, exp_samples: [{labels: '{fault="job"}', value: 1}]}

  - name: ranks of two worlds under one name are not compared, and the page names nobody
    interval: 10s
    input_series:
      - *world
      - *waiting
      - *since
      - *awaited
      - *stuck
      - *behind
      - {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 8x99}
      - {series: 'nccl_rank_info{training_namespace="ml",training_job="llama",instance="a",node="a",rank="10"}', values: 1x99}
      - {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="b",node="b"}', values: 8x99}
      - {series: 'nccl_rank_info{training_namespace="ml",training_job="llama",instance="b",node="b",rank="10"}', values: 1x99}
    promql_expr_test:
      - {expr: 'count by (training_job) (count_over_time(nccl_rank:suspect:info[1h]))', eval_time: 5m, exp_samples: []}
      - {expr: 'count by (training_job) (ALERTS{alertname="NcclJobStalled"})', eval_time: 110s, exp_samples: [{labels: '{training_job="llama"}', value: 1}]}

  - name: a timeout that is only quoted raises no alert, unless another node holds the job's ranks
    interval: 10s
    input_series:
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="shipper",instance="a",node="a"}', values: 1x99}
      - {series: 'nccl_quoted_timeouts_info{training_namespace="ml",training_job="shipper",instance="a",node="a"}', values: 1x99}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="shipper",instance="a"}', values: 5x99}
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="mpi",instance="a",node="a"}', values: 1x99}
      - {series: 'nccl_quoted_timeouts_info{training_namespace="ml",training_job="mpi",instance="a",node="a"}', values: 1x99}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="mpi",instance="a"}', values: 5x99}
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="mpi",instance="b",node="b"}', values: 1x99}
    promql_expr_test:
      - {expr: 'count by (training_job) (group by (training_job) (count_over_time(ALERTS{alertname=~"NcclWatchdogTimeout|NcclJobFailed"}[1h])))', eval_time: 2m, exp_samples: [{labels: '{training_job="mpi"}', value: 1}]}

  - name: after a restart, a timeout that was reported does not page again, and one from the gap does
    interval: 10s
    input_series:
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="slurm-42",instance="a",node="a"}', values: 1x9 stale}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="slurm-42",instance="a"}', values: _ 10x8 stale}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="slurm-42",instance="a",cause="collective_timeout"}', values: _ 10x8 stale}
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="muted",instance="b",node="b"}', values: 0x9 stale}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="muted",instance="b"}', values: _ 10x8 stale}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="muted",instance="b",cause="collective_timeout"}', values: _ 10x8 stale}
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="/logs/slurm-42.out",instance="a2",node="a"}', values: _x12 1x50}
      - {series: 'nccl_replayed_failure_timestamp_seconds{training_namespace="ml",training_job="/logs/slurm-42.out",instance="a2",node="a"}', values: _x12 9x50}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="/logs/slurm-42.out",instance="a2"}', values: _x12 9x50}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="/logs/slurm-42.out",instance="a2",cause="collective_timeout"}', values: _x12 9x50}
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="/logs/muted.out",instance="b2",node="b"}', values: _x12 1x50}
      - {series: 'nccl_replayed_failure_timestamp_seconds{training_namespace="ml",training_job="/logs/muted.out",instance="b2",node="b"}', values: _x12 25x50}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="/logs/muted.out",instance="b2"}', values: _x12 25x50}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="/logs/muted.out",instance="b2",cause="collective_timeout"}', values: _x12 25x50}
      - {series: 'nccl_job_paging_enabled{training_namespace="ml",training_job="/logs/gap.out",instance="a2",node="a"}', values: _x12 1x50}
      - {series: 'nccl_replayed_failure_timestamp_seconds{training_namespace="ml",training_job="/logs/gap.out",instance="a2",node="a"}', values: _x12 110x50}
      - {series: 'nccl_last_timeout_timestamp_seconds{training_namespace="ml",training_job="/logs/gap.out",instance="a2"}', values: _x12 110x50}
      - {series: 'nccl_last_failure_timestamp_seconds{training_namespace="ml",training_job="/logs/gap.out",instance="a2",cause="collective_timeout"}', values: _x12 110x50}
    promql_expr_test:
      - {expr: 'count by (training_job) (group by (training_job) (count_over_time(ALERTS{alertname=~"NcclWatchdogTimeout|NcclJobFailed"}[1h])))', eval_time: 5m, exp_samples: [{labels: '{training_job="slurm-42"}', value: 1}, {labels: '{training_job="/logs/gap.out"}', value: 1}]}

  - name: nobody is named while a node's samples are late, since they may hold an earlier exit
    interval: 10s
    input_series:
      - *world
      - *a_start
      - *b_ranks
      - *waiting
      - *since
      - *awaited
      - *stuck
      - *behind
      - {series: 'nccl_job_live_ranks{training_namespace="ml",training_job="llama",instance="a",node="a"}', values: 8 _x3 8x9}
    promql_expr_test:
      - {expr: 'nccl_rank:suspect:info', eval_time: 30s, exp_samples: []}
      - expr: 'count by (training_job, rank) (nccl_rank:suspect:info)'
        eval_time: 40s
        exp_samples: [{labels: '{training_job="llama",rank="10"}', value: 1}]
