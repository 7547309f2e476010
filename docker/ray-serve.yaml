# serve run docker/ray-serve.yaml
# Replicas read SPARSE8_* and AWS_* from the environment of their Ray node. See docs/guides/scaling.md.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: sparse8
    import_path: sparse8_service.ray_app:app
    logging_config:
      enable_access_log: false
    deployments:
      - name: Replica
        ray_actor_options:
          num_cpus: 1
        # Ray's default of 5 would leave a replica little to merge into one kernel call.
        max_ongoing_requests: 64
        max_queued_requests: 1024
        health_check_period_s: 2
        autoscaling_config:
          min_replicas: 2
          max_replicas: 16
          target_ongoing_requests: 8
          upscale_delay_s: 10
          downscale_delay_s: 300
