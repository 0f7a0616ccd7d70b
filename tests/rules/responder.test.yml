# promtool tests of the warnings from the responder's metrics.
rule_files: [../../deploy/prometheus/*.rules.yml]
evaluation_interval: 1m
group_eval_order: [nccl-settings, nccl-responder]
tests:
  - name: a node that a third job names
    interval: 1m
    input_series:
      - {series: 'nccl_responder_node_suspected_jobs{node="a"}', values: 2 3}
      - {series: 'nccl_responder_gpu_suspected_jobs{node="a",uuid="GPU-a3"}', values: 1 2}
    alert_rule_test:
      - {eval_time: 0m, alertname: NcclNodeRepeatOffender, exp_alerts: []}
      - eval_time: 1m
        alertname: NcclNodeRepeatOffender
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: a was the suspect in 3 different jobs within a week
              description: |-
                GPU-a3 was named in 2 of them.
                Test the node before it gets another large job.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=224261
              dashboard_url: http://localhost:3000/d/nccl-node?var-node=a

  - name: a job's budget, and the cluster's
    interval: 1m
    input_series:
      - {series: 'nccl_responder_budget_spent{scheduler_job="Slurm job 7"}', values: 0 1}
      - {series: nccl_responder_budget_spent, values: 0 1}
    alert_rule_test:
      - {eval_time: 0m, alertname: NcclResponderBudgetSpent, exp_alerts: []}
      - eval_time: 1m
        alertname: NcclResponderBudgetSpent
        exp_alerts:
          - exp_labels: {scheduler_job: Slurm job 7, severity: warning}
            exp_annotations:
              summary: The responder has stopped acting on Slurm job 7
              description: &spent Its budget for the hour is spent, so the next hang will hold its GPUs until a person steps in.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=430588
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The responder has stopped acting on this cluster
              description: *spent
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=430588

  - name: a responder that fails in every way, and one retry that is not worth a warning
    interval: 1m
    input_series:
      - {series: 'nccl_responder_build_info{job="any",instance="r"}', values: 1x9 stale}
      - {series: 'up{job="any",instance="r"}', values: 1x9 0x9}
      - {series: nccl_responder_storage_failing, values: 0x9 1x9}
      - {series: 'nccl_responder_webhooks_total{result="retry"}', values: 0 1x8 2+4x9}
      - {series: 'nccl_responder_webhooks_total{result="unauthorized"}', values: 0x9 1+1x9}
      - {series: 'nccl_responder_actions_total{result="failed"}', values: 0x9 1x9}
    alert_rule_test:
      - {eval_time: 6m, alertname: NcclResponderFailing, exp_alerts: []}
      - {eval_time: 14m, alertname: NcclResponderFailing, exp_alerts: []}
      - eval_time: 15m
        alertname: NcclResponderFailing
        exp_alerts:
          - exp_labels: {problem: down, severity: warning}
            exp_annotations:
              summary: The responder is down
              description: &failing Pages still come, but incidents may go unrecorded and hung jobs untouched. Its log says why.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=18684
          - exp_labels: {problem: storage, severity: warning}
            exp_annotations:
              summary: The responder cannot write to its database
              description: *failing
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=18684
          - exp_labels: {problem: sight, severity: warning}
            exp_annotations:
              summary: The responder cannot record the pages that it is sent
              description: *failing
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=18684
          - exp_labels: {problem: token, severity: warning}
            exp_annotations:
              summary: The responder is sent pages without its token
              description: *failing
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=18684
          - exp_labels: {problem: action, severity: warning}
            exp_annotations:
              summary: The responder could not act
              description: *failing
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=18684
