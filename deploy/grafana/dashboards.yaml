apiVersion: 1

providers:
  - name: brokerscope
    type: file
    options:
      path: /etc/grafana/dashboards
