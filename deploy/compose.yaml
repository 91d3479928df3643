# A whole cluster on one machine, with TLS and generated secrets. See docs/reference/compose.md.
name: offshoot

x-confined: &confined
  user: '1000:1000'
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  restart: unless-stopped
  networks: [cluster]
  logging:
    driver: json-file
    options: { max-size: 20m, max-file: '3' }
  depends_on: &after-init
    init: { condition: service_completed_successfully }

x-patience: &patience
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 5m

x-offshoot: &offshoot # The service `init` builds it.
  image: ${OFFSHOOT_IMAGE:-offshoot}
  pull_policy: never

x-service: &service
  <<: [*confined, *offshoot]
  entrypoint: [tini, --, deploy/docker/with-settings.sh]
  environment: &settings
    OFFSHOOT_PORT: '7700'
    OFFSHOOT_LOG_LEVEL:
    OFFSHOOT_TIMEOUT_SCALE:
    OFFSHOOT_NETWORK_ALLOW:
    OFFSHOOT_NETWORK_DENY:
    OTEL_EXPORTER_OTLP_ENDPOINT: http://traces:4318
    # Jaeger takes no metrics.
    OTEL_METRICS_EXPORTER: none
  healthcheck:
    <<: *patience
    test: [CMD, curl, -fsSk, --noproxy, '*', 'https://127.0.0.1:7700/readyz']
  stop_grace_period: 30s
  depends_on: &after-servers
    <<: *after-init
    nats: &healthy { condition: service_healthy }
    redis: *healthy
    s3: *healthy
    traces: { condition: service_started }

# bubblewrap makes namespaces and mounts, which Docker's default profiles forbid.
x-makes-namespaces: &makes-namespaces
  user: '0:0'
  security_opt: [apparmor=unconfined, seccomp=unconfined]

x-node: &node
  <<: [*makes-namespaces, *service]
  command: [deploy/docker/run-node.sh]
  environment:
    <<: *settings
    OFFSHOOT_NODE_DIR: /data
    OFFSHOOT_POOL_SIZE:
    OFFSHOOT_WARM_POOL_SIZE:
    OFFSHOOT_NETWORK:
  # FUSE, namespaces and cgroups; then a uid for each VM, with its files and its end.
  cap_add:
    [
      SYS_ADMIN,
      NET_ADMIN,
      SYS_CHROOT,
      SETPCAP,
      SETUID,
      SETGID,
      CHOWN,
      DAC_OVERRIDE,
      FOWNER,
      MKNOD,
      KILL,
      SYS_PTRACE,
    ]
  devices: [/dev/fuse, /dev/net/tun]
  networks: [cluster, outside]
  cgroup: private
  # It pauses its guests before it ends, which needs the services below.
  stop_grace_period: 10m
  depends_on:
    <<: *after-servers
    scheduler: *healthy
    snapshot-store: *healthy
    image-cache: *healthy

services:
  init:
    <<: *offshoot
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: ${BUILD_TARGET:-source}
      args: [BASE_IMAGE]
    command:
      [
        deploy/docker/init.sh,
        '--node=node-1,node-2',
        '--proxy=guests.localhost:${PROXY_PORT:-7710}',
      ]
    environment:
      GATEWAY_PORT: ${GATEWAY_PORT:-7700}
      NATS_PORT: ${NATS_PORT:-4222}
    network_mode: none
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE]
    volumes:
      - secrets:/cluster
      - nats-secrets:/parties/nats
      - redis-secrets:/parties/redis
      - s3-secrets:/parties/s3
      - gateway-secrets:/parties/gateway
      - scheduler-secrets:/parties/scheduler
      - snapshot-store-secrets:/parties/snapshot-store
      - image-cache-secrets:/parties/image-cache
      - metering-secrets:/parties/metering
      - node-1-secrets:/parties/vm-host.node-1
      - node-2-secrets:/parties/vm-host.node-2
      - client-secrets:/parties/client
      - nats:/data/nats
      - redis:/data/redis
      - s3:/data/s3

  nats:
    <<: *confined
    image: ${NATS_IMAGE:-nats:2.11.9-alpine}
    entrypoint: [nats-server]
    command: [-c, '/etc/offshoot/nats/${NATS_CONFIG:-server.conf}', -m, '8222']
    working_dir: /srv/data
    volumes: ['nats-secrets:/etc/offshoot/nats:ro', 'nats:/srv/data']
    networks: [cluster, outside]
    ports: ['127.0.0.1:${NATS_PORT:-4222}:4222']
    # On SIGTERM some versions exit with code 1.
    stop_signal: SIGINT
    healthcheck:
      <<: *patience
      test: [CMD, wget, -q, -Y, 'off', -O, /dev/null, 'http://127.0.0.1:8222/healthz']

  redis:
    <<: *confined
    image: ${REDIS_IMAGE:-redis:7.4.7-alpine}
    entrypoint: [redis-server]
    # The file has `appendfsync always`.
    command: [/etc/offshoot/redis/server.conf]
    working_dir: /srv/data
    volumes: ['redis-secrets:/etc/offshoot/redis:ro', 'redis:/srv/data']
    healthcheck:
      <<: *patience
      test: >-
        REDISCLI_AUTH=$$(sed -n 's/^requirepass //p' /etc/offshoot/redis/server.conf)
        redis-cli --tls --cacert /etc/offshoot/redis/ca.crt ping | grep -q PONG

  s3:
    <<: *confined
    image: ${S3_IMAGE:-offshoot-s3}
    pull_policy: never
    build:
      context: docker
      dockerfile: s3.Dockerfile
      args: [CONDA_IMAGE]
    entrypoint: [minio]
    command: [server, --quiet, --certs-dir, /etc/offshoot/s3, /srv/data]
    environment:
      HOME: /tmp
      MINIO_CONFIG_ENV_FILE: /etc/offshoot/s3/env
      MINIO_BROWSER: 'off'
      MINIO_CALLHOME_ENABLE: 'off'
      MINIO_UPDATE: 'off'
    volumes: ['s3-secrets:/etc/offshoot/s3:ro', 's3:/srv/data']
    healthcheck:
      <<: *patience
      test: [CMD, curl, -fsSk, --noproxy, '*', 'https://127.0.0.1:9000/minio/health/cluster']

  traces:
    <<: *confined
    image: ${TRACES_IMAGE:-jaegertracing/jaeger:2.12.0}
    networks: [cluster, outside]
    ports: ['127.0.0.1:${TRACES_PORT:-16686}:16686']
    healthcheck:
      <<: *patience
      test: [CMD, wget, -q, -Y, 'off', -O, /dev/null, 'http://127.0.0.1:13133/status']

  gateway:
    <<: *service
    command: [node, dist/gateway.js]
    volumes: ['gateway-secrets:/etc/offshoot/gateway:ro']
    networks: [cluster, outside]
    ports: ['127.0.0.1:${GATEWAY_PORT:-7700}:7700', '127.0.0.1:${PROXY_PORT:-7710}:7710']

  scheduler:
    <<: *service
    command: [node, dist/scheduler.js]
    volumes: ['scheduler-secrets:/etc/offshoot/scheduler:ro']

  snapshot-store:
    <<: *service
    command: [node, dist/snapshot-store.js]
    volumes: ['snapshot-store-secrets:/etc/offshoot/snapshot-store:ro']

  image-cache:
    <<: [*makes-namespaces, *service]
    command: [node, dist/image-cache.js]
    environment:
      <<: *settings
      OFFSHOOT_IMAGE_CACHE_DIR: /data
    # To confine the tools that convert images, and to read settings that are not root's.
    cap_add: [SYS_ADMIN, NET_ADMIN, SETFCAP, DAC_OVERRIDE]
    volumes: ['image-cache-secrets:/etc/offshoot/image-cache:ro', 'image-cache:/data']
    # It pulls from registries.
    networks: [cluster, outside]

  metering:
    <<: *service
    command: [node, dist/metering.js]
    volumes: ['metering-secrets:/etc/offshoot/metering:ro']

  node-1:
    <<: *node
    volumes: ['node-1-secrets:/etc/offshoot/vm-host.node-1:ro', 'node-1:/data']

  node-2:
    <<: *node
    volumes: ['node-2-secrets:/etc/offshoot/vm-host.node-2:ro', 'node-2:/data']

  # `docker compose run --rm cli ls`
  cli:
    <<: [*offshoot, *confined]
    profiles: [cli]
    restart: 'no'
    depends_on: {}
    entrypoint: [tini, --, deploy/docker/with-settings.sh, offshoot]
    environment:
      OFFSHOOT_HOME: /tmp/offshoot
    volumes: ['client-secrets:/etc/offshoot/client:ro']

networks:
  cluster: { internal: true }
  # For published ports, registries and guests' egress.
  outside:

volumes:
  nats:
  redis:
  s3:
  image-cache:
  node-1:
  node-2:
  # Every secret and the CA's key; then each party's share.
  secrets:
  nats-secrets:
  redis-secrets:
  s3-secrets:
  gateway-secrets:
  scheduler-secrets:
  snapshot-store-secrets:
  image-cache-secrets:
  metering-secrets:
  node-1-secrets:
  node-2-secrets:
  client-secrets:
