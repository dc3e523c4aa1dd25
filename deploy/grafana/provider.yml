apiVersion: 1
providers:
  - name: Warmstart
    type: file
    options: {path: /etc/grafana/dashboards}
