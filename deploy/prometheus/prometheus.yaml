global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: brokerscope
    authorization:
      credentials_file: brokerscope-token
    static_configs:
      - targets: ["brokerscope:7420"]
