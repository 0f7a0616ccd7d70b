# An example for Alertmanager 0.25 and later. Put the secrets in the files named here, change the webhook's address
# and the namespace, owner and queue in the routes, and delete the integrations that you do not use.
# A Slack app's webhook posts to one channel, so each team has a URL of its own.
templates:
  - nccl.tmpl

route:
  receiver: training-chat
  group_by: [alertname, cluster, training_namespace, training_job]
  # Long enough for the page that explains a warning to arrive and inhibit it.
  group_wait: 1m
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: ['severity =~ "info|shadow"']
      receiver: nobody

    # The rules have already waited, and a page is alone in its group. A long group_interval would swallow
    # a job's second stall.
    - matchers: ['severity = "critical"']
      receiver: training-on-call
      group_wait: 0s
      group_interval: 15s
      repeat_interval: 4h
      routes:
        - matchers: ['fault = "infrastructure"']
          receiver: infrastructure-on-call
        # Job alerts carry the scheduler's queue and owner. Nobody is woken for these two.
        - matchers: ['queue = "debug"']
          receiver: training-chat
        - matchers: ['owner = "nightly-tests"']
          receiver: training-chat
        - matchers: ['training_namespace = "research"']
          receiver: research-on-call

    # A job with fewer GPUs than the setting page_min_gpus has the same alerts as warnings. They come as quickly.
    - matchers: ['severity = "warning"', 'alertname =~ "NcclJobStalled|NcclWatchdogTimeout"']
      receiver: training-chat
      group_wait: 0s
      group_interval: 15s
      routes:
        - matchers: ['training_namespace = "research"']
          receiver: research-chat

    # One message for a fault that hits many nodes.
    - matchers: ['alertname =~ "Nccl(Gpu.+|Exporter.+|Responder.+|NodeRepeatOffender|RanksUnreachable|SettingsMissing)"']
      receiver: infrastructure-chat
      group_by: [alertname, cluster]

    - matchers: ['training_namespace = "research"']
      receiver: research-chat

    # Spelt out, because a route with `continue`, such as the responder's, would take the default's place.
    - receiver: training-chat

inhibit_rules:
  - source_matchers: ['alertname =~ "NcclJobStalled|NcclWatchdogTimeout"', 'severity != "shadow"']
    target_matchers: ['alertname =~ "NcclJob(Failed|Idle|NeverStarted|Slow)|NcclRankStraggling|NcclCollectiveLatencyHigh"']
    equal: [cluster, training_namespace, training_job]
  - source_matchers: ['alertname = "NcclJobRestartLoop"']
    target_matchers: ['alertname = "NcclJobFailed"']
    equal: [cluster, training_namespace, training_job]
  - source_matchers: ['alertname = "NcclRanksUnreachable"']
    target_matchers: ['alertname = "NcclExporterDown"']
    equal: [cluster, node]
  - source_matchers: ['alertname = "NcclGpuLost"']
    target_matchers: ['alertname =~ "NcclGpu.+"', 'alertname != "NcclGpuLost"']
    equal: [cluster, node, uuid]

receivers:
  - name: nobody

  - name: training-on-call
    pagerduty_configs:
      - &pagerduty
        routing_key_file: /etc/alertmanager/secrets/pagerduty-training
        description: '{{ template "nccl.title" . }}'
        severity: critical
        class: '{{ .CommonLabels.alertname }}'
        group: '{{ .CommonLabels.training_namespace }}'
        component: '{{ .CommonLabels.training_job }}'
        details:
          firing: '{{ template "nccl.text" . }}'
          resolved: ''
        links:
          - href: '{{ .CommonAnnotations.dashboard_url }}'
            text: Dashboard
    slack_configs:
      - &slack
        api_url_file: /etc/alertmanager/secrets/slack-training
        send_resolved: true
        title: '{{ template "nccl.slack.title" . }}'
        fallback: '{{ template "nccl.slack.title" . }}'
        title_link: '{{ .CommonAnnotations.dashboard_url }}'
        text: '{{ template "nccl.slack.text" . }}'
        color: '{{ template "nccl.slack.color" . }}'
        # Keeps markup off in the text, where a job's own words appear.
        mrkdwn_in: [pretext]
    webhook_configs: &webhook
      - url: http://127.0.0.1:5001/alerts
        send_resolved: true

  - name: infrastructure-on-call
    pagerduty_configs:
      - <<: *pagerduty
        routing_key_file: /etc/alertmanager/secrets/pagerduty-infrastructure
    slack_configs: &infrastructure_slack
      - <<: *slack
        api_url_file: /etc/alertmanager/secrets/slack-infrastructure
    webhook_configs: *webhook

  - name: research-on-call
    pagerduty_configs:
      - <<: *pagerduty
        routing_key_file: /etc/alertmanager/secrets/pagerduty-research
    slack_configs: &research_slack
      - <<: *slack
        api_url_file: /etc/alertmanager/secrets/slack-research
    webhook_configs: *webhook

  - name: training-chat
    slack_configs: [*slack]
    webhook_configs: *webhook

  - name: infrastructure-chat
    slack_configs: *infrastructure_slack
    webhook_configs: *webhook

  - name: research-chat
    slack_configs: *research_slack
    webhook_configs: *webhook
