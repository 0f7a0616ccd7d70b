# Copy into /etc/grafana/provisioning/dashboards, and put grafana/dashboards at the path below.
apiVersion: 1
providers:
  - name: nccl-exporter
    folder: NCCL
    type: file
    allowUiUpdates: false
    options:
      path: /etc/grafana/dashboards/nccl-exporter
