# The one Prometheus that joins what the shards send, and pages. docs/large-fleets.md explains it. Start it with:
#   --web.enable-remote-write-receiver --query.lookback-delta=45s
rule_files:
  - ../prometheus/settings.rules.yml
  - ../prometheus/stalls.rules.yml
  - ../prometheus/jobs.rules.yml
  - ../prometheus/goodput.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]  # EDIT

storage:
  tsdb:
    # A shard that catches up sends old samples.
    out_of_order_time_window: 30m
