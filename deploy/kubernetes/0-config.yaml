# Edit the bucket, etcd and the domain here, and the image in the other files. docs/cluster.md has the steps.
apiVersion: v1
kind: Namespace
metadata:
  name: agentenv
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata: {name: aenv, namespace: agentenv}
data:
  aenv.toml: |
    [cluster]
    schedulers = ["aenv-scheduler:9090"]

    [gateway]
    http_listen_addr = "0.0.0.0:8080"

    [scheduler]
    grpc_listen_addr = "0.0.0.0:9090"
    discovery.mode = "kubernetes"
    etcd.endpoints = ["http://etcd:2379"]

    [sandbox_proxy]
    domains = ["sandboxes.example.com"]

    [snapshot]
    repository_backend = "oss"

    [backend.oss]
    endpoint = "https://s3.eu-west-1.amazonaws.com"
    bucket = "sandboxes"
    region = "eu-west-1"
    credential_process = "cat /run/secrets/aenv/s3.json"
