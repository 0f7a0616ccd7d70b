# Copy into /etc/grafana/provisioning/datasources, unless Grafana already knows your Prometheus.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # The scrape interval. Rates are taken over at least four of them.
      timeInterval: 15s
