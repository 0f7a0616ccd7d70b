# Series that the dashboards draw over time, and that a large job has too many of to add up on each refresh.
# No alert reads them.
groups:
  - name: nccl-dashboards
    interval: 30s
    rules:
      - record: nccl_job:collective_duration_seconds_bucket:rate2m
        expr: |
          sum by (cluster, training_namespace, training_job, op, size_class, method, le) (
            rate(nccl_collective_duration_seconds_bucket[2m])
          )

      - record: nccl_job:collective_bus_bandwidth_bytes_per_second:median
        expr: |
          quantile by (cluster, training_namespace, training_job, op, size_class) (
            0.5, nccl_collective_bus_bandwidth_bytes_per_second
          )

      - record: nccl_exporter:collector_down:info
        expr: |
          group by (cluster, job, instance, collector) (
            nccl_exporter_collector_up == 0 unless nccl_exporter_collector_expected == 0
          )
