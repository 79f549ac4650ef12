"""Which nodes there should be, and where: from the config, or from a Kubernetes Service's EndpointSlices."""

import ssl
from pathlib import Path

import httpx
import msgspec

from agentenv.cluster.protocol import Place
from agentenv.cluster_settings import KubernetesConfig, SchedulerConfig
from agentenv.errors import Invalid, Unavailable
from agentenv.tasks import in_thread

REQUEST_SECONDS = 10


class _Conditions(msgspec.Struct):
    ready: bool | None = None  # Kubernetes says to read an unknown one as true.
    terminating: bool | None = None


class _Endpoint(msgspec.Struct, rename="camel"):
    addresses: list[str]
    conditions: _Conditions = msgspec.field(default_factory=_Conditions)
    node_name: str = ""


class _Slice(msgspec.Struct):
    endpoints: list[_Endpoint] | None = None


class _Slices(msgspec.Struct):
    items: list[_Slice]


class Discovery:
    def __init__(self, config: SchedulerConfig) -> None:
        self._static = {each.id: Place(each.id, each.endpoint, "ready") for each in config.nodes}
        self._kubernetes = config.discovery.kubernetes if config.discovery.mode == "kubernetes" else None
        if self._kubernetes:
            try:
                self._tls = ssl.create_default_context(cafile=self._kubernetes.ca_file)
            except OSError as error:
                raise Invalid(f"cannot use Kubernetes' certificate {self._kubernetes.ca_file}: {error}") from None
        elif not self._static:
            raise Invalid('list the nodes in scheduler.nodes, or set scheduler.discovery.mode = "kubernetes"')

    async def places(self) -> dict[str, Place]:
        if not self._kubernetes:
            return self._static
        endpoints = [each for found in await self._slices(self._kubernetes) for each in found.endpoints or ()]
        places = {}
        # By the host's name, which like its home outlasts a Pod. While a Pod is replaced, the ready one counts.
        for each in sorted(endpoints, key=_is_ready):
            host = f"[{each.addresses[0]}]" if ":" in each.addresses[0] else each.addresses[0]
            endpoint = f"{host}:{self._kubernetes.port}"
            places[each.node_name] = Place(each.node_name, endpoint, "ready" if _is_ready(each) else "closed")
        return places

    async def _slices(self, config: KubernetesConfig) -> list[_Slice]:
        token = (await in_thread(Path(config.token_file).read_text)).strip()  # Kubernetes replaces it every hour.
        url = f"{config.api_url}/apis/discovery.k8s.io/v1/namespaces/{config.namespace}/endpointslices"
        selector = {"labelSelector": f"kubernetes.io/service-name={config.service_name}"}
        try:
            async with httpx.AsyncClient(verify=self._tls, timeout=REQUEST_SECONDS, trust_env=False) as http:
                response = await http.get(url, params=selector, headers={"Authorization": f"Bearer {token}"})
            if not response.is_success:
                raise Unavailable(f"Kubernetes refuses to list EndpointSlices: {response.text[:500]}")
            return msgspec.json.decode(response.content, type=_Slices).items
        except (httpx.HTTPError, ssl.SSLError, msgspec.DecodeError) as error:
            raise Unavailable(f"cannot list EndpointSlices: {str(error) or type(error).__name__}") from None


def _is_ready(endpoint: _Endpoint) -> bool:
    return endpoint.conditions.ready is not False and not endpoint.conditions.terminating
