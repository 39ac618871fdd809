global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: doyen-core
    static_configs:
      - targets: ["10.0.0.1:7402", "10.0.0.2:7402", "10.0.0.3:7402"]
  - job_name: doyen-edge
    static_configs:
      - targets: ["10.0.0.1:7422", "10.0.0.2:7422", "10.0.0.3:7422"]
