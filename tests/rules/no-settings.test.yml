# promtool test of the rule files without their settings.
rule_files: [../../deploy/prometheus/nodes.rules.yml]
tests:
  - name: the settings are missing
    interval: 1m
    alert_rule_test:
      - eval_time: 5m
        alertname: NcclSettingsMissing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The nccl-exporter rules have no settings
              description: Nothing can page until settings.rules.yml is loaded beside the other rule files.
              runbook_url: http://localhost:3000/d/nccl-runbooks?viewPanel=858859
