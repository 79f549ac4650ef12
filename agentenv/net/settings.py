"""The operator's `[network]` section. A bad value fails when the file is read."""

import ipaddress
from typing import Annotated

import msgspec

from agentenv.net.matching import parse_span

DNS_PORT = 53
POOL_PREFIX_LENGTHS = range(12, 31)  # A link's name has room for 20 bits of its address.


def split_port(entry: str) -> tuple[str, int | None]:
    """Split `192.0.2.1:80`. An entry without a port, IPv6 included, comes back whole."""
    address, colon, port = entry.partition(":")
    if not colon or ":" in port:
        return entry, None
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{entry!r} has no valid port")
    return str(ipaddress.IPv4Address(address)), int(port)


class EgressConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    always_denied_cidrs: tuple[str, ...] = (
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host services, on a public address.
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.168.0.0/16",
    )
    openings: tuple[str, ...] = ()
    upstream_ca_file: str | None = None
    bandwidth_bytes_per_sec: Annotated[int, msgspec.Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        for entry in self.always_denied_cidrs:
            if parse_span(entry) is None:
                raise ValueError(f"always_denied_cidrs: {entry!r} is not an address or a CIDR")
        for entry in self.openings:
            addresses, port = split_port(entry)
            if parse_span(addresses) is None or ":" in addresses:
                raise ValueError(f"openings: {entry!r} is not an IPv4 address, a CIDR or an address and port")
            if addresses.startswith("127.") and port in (None, DNS_PORT):
                raise ValueError(f"openings: {entry!r} is on loopback, so it needs a port, and not {DNS_PORT}")


class DnsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    resolvers: tuple[str, ...] = ()  # Empty: those of /etc/resolv.conf.

    def __post_init__(self) -> None:
        for entry in self.resolvers:
            ipaddress.ip_address(split_port(entry)[0])


class InternalConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    veth_cidr: str = "10.12.0.0/16"

    def __post_init__(self) -> None:
        pool = ipaddress.IPv4Network(self.veth_cidr)
        if pool.prefixlen not in POOL_PREFIX_LENGTHS or pool.is_link_local or pool.is_loopback:
            raise ValueError(f"veth_cidr: {self.veth_cidr!r} must be a /12 to /30, neither link-local nor loopback")


class NetworkConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    egress: EgressConfig = EgressConfig()
    dns: DnsConfig = DnsConfig()
    internal: InternalConfig = InternalConfig()
