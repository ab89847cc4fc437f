apiVersion: 1
providers:
  - name: BluTrain
    type: file
    options:
      path: /usr/share/blutrain/grafana/dashboards
