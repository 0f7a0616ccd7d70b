# Alerts show at http://localhost:9093, and incidents at http://localhost:10129.
# Nobody is told until on-call has an integration.
# deploy/alertmanager/alertmanager.yml has examples for Slack, PagerDuty and a webhook.
route:
  receiver: nobody
  group_by: [alertname, training_namespace, training_job]
  routes:
    - matchers: ['alertname =~ "NcclJobStalled|NcclWatchdogTimeout|NcclJobFailed"']
      receiver: responder
      group_wait: 0s
      group_interval: 15s
      continue: true
    - matchers: ['severity = "critical"']
      receiver: on-call
      group_wait: 0s
      group_interval: 15s

receivers:
  - name: nobody
  - name: responder
    webhook_configs:
      - url: http://responder:10129/webhook
        http_config:
          authorization: {credentials_file: /etc/nccl-exporter/token}
  - name: on-call
    # webhook_configs:
    #   - url: https://example.org/alerts
