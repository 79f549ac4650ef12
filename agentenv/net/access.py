"""Who may reach what. The firewall, the resolver and the proxy all take their answers from here."""

from agentenv.errors import Invalid
from agentenv.net.matching import Addresses, Names, patterns_matching
from agentenv.net.policy import Policy
from agentenv.net.settings import DNS_PORT, NetworkConfig, split_port
from agentenv.net.slot import GATEWAY_ADDRESS, GUEST_ADDRESS

_NEVER_ROUTED = ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", GUEST_ADDRESS, GATEWAY_ADDRESS)
_EVERYWHERE = ~Addresses()


class Walls:
    """The operator's limits, which no policy can lift. The host's own addresses are known only to its firewall."""

    def __init__(self, config: NetworkConfig) -> None:
        sealed = Addresses.among([*_NEVER_ROUTED, config.internal.veth_cidr])
        openings = [split_port(entry) for entry in config.egress.openings]
        endpoints = [(address, port) for address, port in openings if port]
        self.open_ranges = Addresses.among(addresses for addresses, port in openings if not port) - sealed
        self.open_endpoints = [(address, port) for address, port in endpoints if address not in sealed]
        self.closed = (Addresses.among(config.egress.always_denied_cidrs) | sealed) - self.open_ranges
        # A guest has a loopback of its own, so it finds these at its gateway.
        self.loopback_by_port = {port: address for address, port in endpoints if address.startswith("127.")}

    def permits(self, address: str, port: int) -> bool:
        return address not in self.closed or (address, port) in self.open_endpoints


class Access:
    """A checked policy, ready for questions."""

    def __init__(self, policy: Policy, walls: Walls) -> None:
        self.policy = policy
        self.walls = walls
        self._allowed_names = Names(policy.allow_out)
        self._denied_names = Names(policy.deny_out)
        allowed = Addresses.among(policy.allow_out)
        denied = Addresses.among(policy.deny_out) if policy.allow_internet else _EVERYWHERE
        self._allowed = allowed
        self._not_denied = ~denied
        self._resolves_by_default = bool(self._not_denied - walls.closed)
        self.judges_names = bool(self._allowed_names or self._denied_names)
        # Reachable without giving a name. Any address could be a denied name's, so one of those ends the default.
        self.direct = allowed if self._denied_names else allowed | self._not_denied
        self.dns_servers = policy.dns_servers if self._allowed_names else None  # As in E2B.
        for server in self.dns_servers or ():
            if not walls.permits(server, DNS_PORT):
                raise Invalid(f"dnsServers: {server!r} is in a range that this server's operator has closed")

    def denies_alias(self, name: str, target: str) -> bool:
        """Whether a name is only another way to say a denied one."""
        return target in self._denied_names and not (name in self._allowed_names or target in self._allowed_names)

    def resolves(self, name: str) -> bool:
        return name in self._allowed_names or (self._resolves_by_default and name not in self._denied_names)

    def permits(self, address: str, port: int, name: str | None = None) -> bool:
        """Judge a connection. Pass a name only if we ourselves resolved it to the address."""
        if not (self.walls.permits(address, port) or self.loopback(address, port)):
            return False
        if name is None:
            return address in self.direct
        if name in self._allowed_names or address in self._allowed:
            return True
        return name not in self._denied_names and address in self._not_denied

    def loopback(self, address: str, port: int) -> str | None:
        """The host's loopback address that a connection to the gateway stands for."""
        return self.walls.loopback_by_port.get(port) if address == GATEWAY_ADDRESS else None

    def headers_for(self, name: str) -> dict[str, str] | None:
        """The headers to set on requests to a host, or None if no rule matches it."""
        for pattern in patterns_matching(name):
            if (rules := self.policy.rules.get(pattern)) is not None:
                return {header.lower(): value for rule in rules for header, value in rule.transform.headers.items()}
        return None
