scrape_configs:
  # Each replica counts for itself, so scrape them one by one and not through nginx.
  - job_name: sparse8
    scrape_interval: 5s
    authorization:
      credentials_file: /run/secrets/infer-key
    static_configs:
      - targets: ["replica-1:8000", "replica-2:8000"]
