apiVersion: 1

providers:
  - name: latency-budget-gateway
    type: file
    updateIntervalSeconds: 30
    options:
      path: /etc/grafana/dashboards
