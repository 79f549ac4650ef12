# A fleet on one host, to try it out:
#   export AENV_API_KEY=e2b_$(openssl rand -hex 20) AENV_CLUSTER_SECRET=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
name: agentenv

x-part: &part
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  configs:
    - {source: aenv, target: /etc/aenv/aenv.toml}
  environment: &secret
    AENV_CLUSTER_SECRET: ${AENV_CLUSTER_SECRET:?set it to 32 or more random characters}

x-key: &key
  AENV_API_KEY: ${AENV_API_KEY:?set it to e2b_ and 40 random hexadecimal digits}

x-node: &node
  <<: *part
  privileged: true
  cgroup: host
  depends_on: [scheduler]
  pre_stop:
    - command: [aenv, drain]

services:
  etcd:
    build:
      dockerfile_inline: |
        FROM debian:13-slim
        RUN apt-get update -qq && apt-get install -qq --yes --no-install-recommends etcd-server
    command:
      - etcd
      - --data-dir=/var/lib/etcd/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=10m
    restart: unless-stopped
    volumes: [etcd:/var/lib/etcd]
  scheduler:
    <<: *part
    command: [scheduler]
    user: nobody
    healthcheck: {disable: true}
    depends_on: [etcd]
  gateway:
    <<: *part
    command: [gateway]
    user: nobody
    healthcheck: {disable: true}
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [scheduler]
  # Each home has a path of its own, since a node names its cgroups after that, and these share a host.
  node-a:
    <<: *node
    hostname: node-a
    environment: {<<: [*secret, *key], AENV_HOME_PATH: /var/lib/aenv/a}
    volumes: [node-a:/var/lib/aenv, repository:/repository]
  node-b:
    <<: *node
    hostname: node-b
    environment: {<<: [*secret, *key], AENV_HOME_PATH: /var/lib/aenv/b}
    volumes: [node-b:/var/lib/aenv, repository:/repository]

volumes: {etcd: {}, repository: {}, node-a: {}, node-b: {}}

configs:
  aenv:
    content: |
      [cluster]
      schedulers = ["scheduler:9090"]

      [gateway]
      http_listen_addr = "0.0.0.0:8080"

      [scheduler]
      grpc_listen_addr = "0.0.0.0:9090"
      etcd.endpoints = ["http://etcd:2379"]
      nodes = [{id = "node-a", endpoint = "node-a:8000"}, {id = "node-b", endpoint = "node-b:8000"}]

      [sandbox_proxy]
      domains = ["localhost:8080"]

      [backend.posix_fs]
      snapshot_store = "/repository"
