"""The operator's `[cluster]`, `[gateway]` and `[scheduler]` sections. Every server loads this, unlike `cluster/`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Address = Annotated[str, Meta(pattern=r"^[^/\s]+:[0-9]{1,5}$")]
Url = Annotated[str, Meta(pattern=r"^https?://\S+$")]
Strategy = Literal["round_robin", "random", "weighted"]


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ClusterConfig(_Section, frozen=True):
    schedulers: tuple[Address, ...] = ()  # With none, a node is on its own.
    secret_file: str = ""  # Unless AENV_CLUSTER_SECRET is set.
    pause_waits_for_upload: bool = True


class GatewayConfig(_Section, frozen=True):
    http_listen_addr: Address = "127.0.0.1:8080"


class StaticNode(_Section, frozen=True):
    id: str
    endpoint: Address


class KubernetesConfig(_Section, frozen=True):
    namespace: str = "agentenv"
    service_name: str = "aenv-nodes"
    port: Annotated[int, Meta(ge=1, le=65535)] = 8000
    api_url: Url = "https://kubernetes.default.svc"
    token_file: str = "/var/run/secrets/kubernetes.io/serviceaccount/token"
    ca_file: str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"


class DiscoveryConfig(_Section, frozen=True):
    mode: Literal["static", "kubernetes"] = "static"
    kubernetes: KubernetesConfig = KubernetesConfig()


class EtcdConfig(_Section, frozen=True):
    endpoints: Annotated[tuple[Url, ...], Meta(min_length=1)] = ("http://127.0.0.1:2379",)
    prefix: str = "/agentenv/"
    ca_file: str = ""
    certificate_file: str = ""
    key_file: str = ""


class SchedulerConfig(_Section, frozen=True):
    grpc_listen_addr: Address = "127.0.0.1:9090"
    strategy: Strategy = "round_robin"
    lease_secs: Annotated[int, Meta(ge=5, le=3600)] = 30
    nodes: tuple[StaticNode, ...] = ()
    discovery: DiscoveryConfig = DiscoveryConfig()
    etcd: EtcdConfig = EtcdConfig()

    def __post_init__(self) -> None:
        if len({each.id for each in self.nodes}) < len(self.nodes):
            raise ValueError("two of its nodes have the same id")
