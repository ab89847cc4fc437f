# Scrapes one coordinator. Give it a fixed port with `coordinator: {page_port: 7651}` in config.yaml,
# and put the `metrics_token` of `bt dashboard --json` into a file `token` beside this one.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: blutrain
    authorization:
      credentials_file: token
    static_configs:
      - targets: ["127.0.0.1:7651"]
