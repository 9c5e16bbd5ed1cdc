# docs/guide/monitoring.md has the steps. Fill in:
#   YOUR_SERVER: the host and port of podserve, such as 10.0.0.2:8000
#
# For `prometheus --config.file`, or to add to the configuration that you have.
scrape_configs:
- job_name: podserve
  scrape_interval: 15s
  metrics_path: /metrics  # after the --route-prefix, if there is one
  authorization:  # Leave this out if the server has no key.
    credentials_file: podserve-api-key  # beside this file
  static_configs:
  - targets: ["YOUR_SERVER"]
