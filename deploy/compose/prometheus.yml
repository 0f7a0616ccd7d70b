global:
  scrape_interval: 15s
  evaluation_interval: 10s

rule_files:
  - rules/*.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: nccl-exporter
    static_configs:
      - targets: [exporter:10128]
  - job_name: nccl-responder
    static_configs:
      - targets: [responder:10129]
