"""A real fleet: etcd, SeaweedFS, two schedulers, two gateways and three nodes."""
