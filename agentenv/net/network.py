"""The network as the rest of the server sees it: make a slot, serve it under a policy, change the policy."""

import resource
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

import structlog
import trio
from pyroute2 import NetlinkError

from agentenv.errors import AgentEnvError
from agentenv.net import nftables
from agentenv.net.access import Access, Walls
from agentenv.net.certificates import Authority
from agentenv.net.dns import Resolver
from agentenv.net.firewall import PROXY_PORT, slot_table
from agentenv.net.flows import prod_connections_to
from agentenv.net.host import Host
from agentenv.net.interception import Interceptor
from agentenv.net.matching import Addresses
from agentenv.net.policy import Policy
from agentenv.net.proxy import Proxy
from agentenv.net.requests import Secrets
from agentenv.net.settings import DNS_PORT, NetworkConfig
from agentenv.net.slot import Slot, adopt_slot, create_slot
from agentenv.net.sockets import Quota, open_gateway_socket, serve_connections

PROXIED_CONNECTIONS_MAX = 256  # For each slot, like the next.
DNS_QUERIES_MAX = 64
DESCRIPTORS_PER_CONNECTION = 4  # It holds two, so guests together get half of the server's descriptors.
REPAIR_DELAY_SECONDS = 0.2  # A firewall reload is a burst of changes.

_NETLINK_NETFILTER = 12
_NFTABLES_CHANGES = 1 << 6

log = structlog.get_logger()


@asynccontextmanager
async def open_network(home: Path, config: NetworkConfig) -> AsyncIterator["Network"]:
    """Set the host up. Leaving the block undoes nothing, since sandboxes outlive the server: see `Network.remove`."""
    network = await trio.to_thread.run_sync(Network, home, config)
    with closing(network.rules):
        async with trio.open_nursery() as nursery:
            await nursery.start(network.maintain_host)
            yield network
            nursery.cancel_scope.cancel()


class Network:
    def __init__(self, home: Path, config: NetworkConfig) -> None:
        """Blocks, to load the CA and set the host up."""
        authority = Authority(home / "secrets" / "egress-ca")
        self.ca_pem = authority.pem
        self.rules = nftables.Loader()
        self._config = config
        self._walls = Walls(config)
        self._default_access = Access(Policy(), self._walls)
        self._interceptor = Interceptor(authority, config.egress.upstream_ca_file)
        self._host = Host(home, config.internal.veth_cidr, self._walls)
        self._host.set_up()
        self._quota = Quota(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // DESCRIPTORS_PER_CONNECTION)
        self._maintenance = trio.CancelScope()
        # One at a time: the kernel locks links globally, and more threads would only take the GIL from the server.
        self._host_thread = trio.CapacityLimiter(1)

    async def create_slot(self) -> Slot:
        """Make a slot with a way out, under the default policy."""
        return await trio.to_thread.run_sync(self._create_slot, limiter=self._host_thread)

    async def adopt_slot(self, pid: int) -> Slot:
        await trio.lowlevel.checkpoint()
        return adopt_slot(pid)

    async def remove(self) -> None:
        """Take our links and rules off the host. Slots that are still open lose their way out."""
        self._maintenance.cancel()
        await trio.to_thread.run_sync(self._host.remove, limiter=self._host_thread)

    async def serve(
        self, slot: Slot, policy: Policy, secrets: Secrets, *, task_status: trio.TaskStatus["Egress"]
    ) -> None:
        """Install a policy, then serve the slot's DNS and proxy. When cancelled, the policy stays in force.

        The slot must stay open until this returns.
        """

        def access() -> Access:
            return egress.access

        with (
            open_gateway_socket(slot.net_fd, socket.SOCK_DGRAM, DNS_PORT) as dns_datagrams,
            open_gateway_socket(slot.net_fd, socket.SOCK_STREAM, DNS_PORT) as dns_listener,
            open_gateway_socket(slot.net_fd, socket.SOCK_STREAM, PROXY_PORT) as proxy_listener,
        ):
            resolver = Resolver(slot.net_fd, self._config.dns.resolvers, access)
            proxy = Proxy(slot.net_fd, access, resolver, self._interceptor, secrets)
            installed = await self.install(slot, policy)
            queries, connections = Quota(DNS_QUERIES_MAX, self._quota), Quota(PROXIED_CONNECTIONS_MAX, self._quota)
            async with trio.open_nursery() as nursery:
                egress = Egress(self, slot, installed, proxy)
                nursery.start_soon(egress.announce_cuts)
                nursery.start_soon(resolver.serve_datagrams, dns_datagrams, queries)
                nursery.start_soon(serve_connections, dns_listener, queries, resolver.serve_stream)
                nursery.start_soon(serve_connections, proxy_listener, connections, proxy.serve)
                task_status.started(egress)

    async def install(self, slot: Slot, policy: Policy) -> Access:
        """Replace a slot's firewall. If this raises or is cancelled, nothing has changed."""
        if policy == slot.installed == self._default_access.policy:
            return self._default_access
        return await trio.to_thread.run_sync(self._install, slot, policy)

    async def maintain_host(self, *, task_status: trio.TaskStatus[None]) -> None:
        """Repair the host's firewall now and whenever it changes, as when Docker starts after us."""
        with self._maintenance, socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as changes:
            changes.bind((0, _NFTABLES_CHANGES))
            await trio.to_thread.run_sync(self._host.repair, limiter=self._host_thread)
            task_status.started()
            while True:
                await trio.lowlevel.wait_readable(changes)
                await trio.sleep(REPAIR_DELAY_SECONDS)
                with suppress(OSError):  # Empty, or overrun; then we come round once more.
                    while changes.recv(1, socket.MSG_DONTWAIT):
                        pass
                try:
                    await trio.to_thread.run_sync(self._host.repair, limiter=self._host_thread)
                except nftables.FirewallError as error:
                    log.warning("cannot repair the host's firewall", error=str(error))

    def _create_slot(self) -> Slot:
        try:
            with ExitStack() as on_failure:
                slot = create_slot()
                on_failure.callback(slot.close)
                self._install(slot, self._default_access.policy)
                self._host.connect(slot)
                on_failure.pop_all()
        except (OSError, NetlinkError) as error:
            raise AgentEnvError(f"cannot make a sandbox's network: {error}") from error
        return slot

    def _install(self, slot: Slot, policy: Policy) -> Access:
        access = Access(policy.checked(), self._walls)
        if policy != slot.installed:
            self.rules.load(slot_table(access, self._config.egress.bandwidth_bytes_per_sec), slot.net_fd)
            slot.installed = policy
        return access


class Egress:
    """A handle on a slot that is being served."""

    def __init__(self, network: Network, slot: Slot, access: Access, proxy: Proxy) -> None:
        self.access = access
        self._network = network
        self._slot = slot
        self._proxy = proxy
        self._cut = Addresses()  # Forbidden since the guest was last told.
        self._has_cut = trio.Event()

    async def update(self, policy: Policy) -> None:
        """Change the policy and cut what it forbids. If this raises or is cancelled, the old one stands.

        Only the slot's owner calls this, so calls do not overlap.
        """
        old, self.access = self.access, await self._network.install(self._slot, policy)
        self._proxy.cut_forbidden()
        self._cut = (self._cut | old.direct) - self.access.direct
        self._has_cut.set()

    async def announce_cuts(self) -> None:
        """Make the guest notice the connections that updates have stopped. An update does not wait for that."""
        while True:
            await self._has_cut.wait()
            cut, self._cut, self._has_cut = self._cut, Addresses(), trio.Event()
            try:
                await trio.to_thread.run_sync(prod_connections_to, cut, self._slot.net_fd)
            except (OSError, NetlinkError) as error:  # The connections are stopped all the same.
                log.warning("cannot tell a guest of its cut connections", error=str(error))
