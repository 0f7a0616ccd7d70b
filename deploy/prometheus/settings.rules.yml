# Every threshold of the other rule files, and the two link bases. Change them here and nowhere else.
groups:
  - name: nccl-settings
    interval: 10s
    rules:
      # 1 gives every page the severity "shadow", which notifies nobody and can be counted.
      - record: nccl_setting:shadow_mode
        expr: vector(0)

      # Where the runbooks are published, and where Grafana is (no trailing slash).
      - record: nccl_setting:runbook_url
        expr: vector(1)
        labels:
          url: docs/runbooks.md
      - record: nccl_setting:grafana_url
        expr: vector(1)
        labels:
          url: http://localhost:3000

      # How long evidence must hold before it is believed. Keep it above the scrape interval.
      - record: nccl_setting:confirm_seconds
        expr: vector(18)
      # How long probed ranks may be seen waiting with no suspect before the page.
      - record: nccl_setting:no_suspect_seconds
        expr: vector(100)
      # A busy suspect, or passive evidence alone, pages at this share of the collective's timeout.
      - record: nccl_setting:timeout_ratio
        expr: vector(0.5)
      # The collective's timeout, where the exporter cannot see it.
      - record: nccl_setting:assumed_timeout_seconds
        expr: vector(600)

      # How long a logged timeout, failure or NaN loss keeps its alert firing.
      - record: nccl_setting:log_event_seconds
        expr: vector(600)
      # How long a job may take to make its first progress.
      - record: nccl_setting:startup_seconds
        expr: vector(1800)
      # How long a job may go without progress while no rank waits.
      - record: nccl_setting:idle_seconds
        expr: vector(1800)
      # Restarts within an hour that make a restart loop.
      - record: nccl_setting:restarts_per_hour
        expr: vector(3)
      # A straggler's share of time in communication is at least this far below its job's median.
      - record: nccl_setting:straggler_gap_ratio
        expr: vector(0.15)
      # Collective latency is high at this multiple of the job's own median.
      - record: nccl_setting:latency_factor
        expr: vector(3)

      # How long a critical Xid keeps its alert firing.
      - record: nccl_setting:xid_seconds
        expr: vector(3600)
      # The exporter is behind when this much log text stays unread.
      - record: nccl_setting:unread_log_bytes
        expr: vector(268435456)
