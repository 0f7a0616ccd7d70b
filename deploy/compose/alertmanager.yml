# Alerts show at http://localhost:9093, and go nowhere else until on-call has an integration.
# deploy/alertmanager/alertmanager.yml has examples for Slack, PagerDuty and a webhook.
route:
  receiver: nobody
  group_by: [alertname, training_namespace, training_job]
  routes:
    - matchers: ['severity = "critical"']
      receiver: on-call
      group_wait: 0s
      group_interval: 15s

receivers:
  - name: nobody
  - name: on-call
    # webhook_configs:
    #   - url: https://example.org/alerts
