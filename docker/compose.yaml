# Two replicas behind nginx, over an S3 store, watched by Prometheus. See docs/guides/scaling.md.
name: sparse8

x-replica: &replica
  build: ..
  environment:
    SPARSE8_API_KEY: ${SPARSE8_API_KEY:?choose the key that allows everything}
    SPARSE8_INFER_KEY: ${SPARSE8_INFER_KEY:?choose the key that allows only inference}
    SPARSE8_STORE: s3://models
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_REGION: us-east-1
    AWS_ACCESS_KEY_ID: sparse8
    AWS_SECRET_ACCESS_KEY: &s3-secret ${S3_SECRET:?choose the secret of the S3 store}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 130s
  depends_on:
    bucket: {condition: service_completed_successfully}

services:
  replica-1: *replica
  replica-2: *replica

  nginx:
    image: nginx:1.28-alpine
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    restart: unless-stopped
    depends_on:
      # nginx resolves the replicas' addresses once, so it restarts with them.
      replica-1: {condition: service_healthy, restart: true}
      replica-2: {condition: service_healthy, restart: true}

  s3:
    # Racing uploads need an atomic create-if-absent, which SeaweedFS has from 4.18.
    image: &seaweedfs chrislusf/seaweedfs:4.18
    entrypoint: [weed, server]
    command:
      - -dir=/data
      - -master.volumeSizeLimitMB=1024
      - -volume.max=100
      # Only the S3 port asks for credentials, so the others stay on loopback.
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
    environment:
      AWS_ACCESS_KEY_ID: sparse8
      AWS_SECRET_ACCESS_KEY: *s3-secret
    volumes: ["models:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

  bucket:
    image: *seaweedfs
    entrypoint: [sh, -c]
    command:
      # The shell's exit status does not say whether the bucket was made.
      - >-
        for try in $$(seq 60); do
        printf 's3.bucket.create -name models\ns3.bucket.list\n'
        | weed shell -master=127.0.0.1:9333 | grep 'models.*size' && exit; sleep 1; done; exit 1
    network_mode: service:s3
    depends_on:
      s3: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]
    secrets: [infer-key]
    restart: unless-stopped

secrets:
  infer-key:
    environment: SPARSE8_INFER_KEY

volumes:
  models:
