"""The text of our two nftables tables: one in each slot, and one on the host.

Every packet is judged, not only a connection's first, so a new policy also stops the connections that it forbids.
"""

from agentenv.net.access import Access, Walls
from agentenv.net.matching import Addresses, address_text
from agentenv.net.settings import DNS_PORT
from agentenv.net.slot import GATEWAY_ADDRESS, GUEST_ADDRESS, TAP_NAME, UPLINK_NAME

PROXY_PORT = 81  # Privileged, so that a VMM cannot take it while the server is down.
VOLUMES_PORT = 635  # Likewise. Only a sandbox with volumes has a listener there.
PROXY_MARK = 1  # On the proxy's sockets. Setting a mark takes a privilege that the VMM lacks.
TRANSFORMED_PORTS = "80, 443"

# The kernel's connection table and the server's event loop are shared by all sandboxes.
CONNECTIONS_MAX = 8192
CONNECTIONS_PER_SECOND_MAX = 1000
PROXIED_CONNECTIONS_PER_SECOND_MAX = 200
DNS_QUERIES_PER_SECOND_MAX = 300

_REFUSE = """
    chain refuse {
        meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited
    }"""


def slot_table(access: Access, bandwidth_bytes_per_sec: int) -> str:
    """A script that replaces a slot's rules in one transaction."""
    over_bandwidth = f"limit rate over {bandwidth_bytes_per_sec} bytes/second drop" if bandwidth_bytes_per_sec else ""
    return f"""
    table inet aenv
    flush table inet aenv
    table inet aenv {{
        {_REFUSE}
        chain walls {{
            {_openings(access.walls)}
            {_rule("ip daddr", access.walls.closed, "goto refuse")}
        }}
        chain from_guest {{
            meta nfproto != ipv4 drop
            ip saddr != {GUEST_ADDRESS} drop
            {over_bandwidth}
            ip daddr != {GATEWAY_ADDRESS} goto walls
        }}
        chain prerouting {{
            type filter hook prerouting priority mangle
            iifname "{TAP_NAME}" goto from_guest
            {over_bandwidth}
        }}
        chain transformed {{
            {f"tcp dport {{ {TRANSFORMED_PORTS} }} redirect to :{PROXY_PORT}" if access.policy.rules else ""}
        }}
        chain redirects {{
            type nat hook prerouting priority dstnat
            iifname != "{TAP_NAME}" accept
            {_redirects(access)}
        }}
        chain opening {{
            iifname != "{TAP_NAME}" drop
            {_over(CONNECTIONS_PER_SECOND_MAX)} drop
            ct count over {CONNECTIONS_MAX} goto refuse
        }}
        chain forward {{
            type filter hook forward priority filter; policy drop
            ct state invalid drop
            ct state new jump opening
            {_rule("ct original ip daddr", access.direct, "accept")}
            goto refuse
        }}
        chain input {{
            type filter hook input priority filter; policy drop
            udp dport {DNS_PORT} {_over(DNS_QUERIES_PER_SECOND_MAX)} drop
            ct state established,related accept
            iifname != "{TAP_NAME}" drop
            ip daddr != {GATEWAY_ADDRESS} drop
            udp dport {DNS_PORT} accept
            {_over(PROXIED_CONNECTIONS_PER_SECOND_MAX)} drop
            tcp dport {{ {DNS_PORT}, {PROXY_PORT}, {VOLUMES_PORT} }} accept
            goto refuse
        }}
        chain output {{
            type filter hook output priority filter; policy drop
            meta mark {PROXY_MARK} accept
            oifname "{TAP_NAME}" ct state established accept
            ct state related accept
        }}
        chain postrouting {{
            type nat hook postrouting priority srcnat
            oifname "{UPLINK_NAME}" masquerade
        }}
    }}
    """


def host_table(name: str, walls: Walls) -> str:
    """A script that replaces the host's rules for links whose names begin with the table's.

    The walls come before any DNAT, so that a port published by a container counts as the host's.
    """
    return f"""
    table inet {name}
    delete table inet {name}
    table inet {name} {{
        {_REFUSE}
        chain walls {{
            type filter hook prerouting priority mangle
            iifname != "{name}*" accept
            meta nfproto != ipv4 drop
            fib saddr . iif oif missing drop
            ct state invalid drop
            {_openings(walls)}
            fib daddr type != unicast goto refuse
            {_rule("ip daddr", walls.closed, "goto refuse")}
        }}
        chain forward {{
            type filter hook forward priority filter
            oifname "{name}*" ct state & (established | related) == 0 drop
            iifname "{name}*" tcp flags syn tcp option maxseg size set rt mtu
        }}
        chain postrouting {{
            type nat hook postrouting priority srcnat
            iifname "{name}*" masquerade
        }}
    }}
    """


def _redirects(access: Access) -> str:
    """Send to the server only what needs it: connections that must give a name, or may need a header."""
    to_proxy = f"redirect to :{PROXY_PORT}"
    host_ports = [port for port in access.walls.loopback_by_port if port != VOLUMES_PORT]
    rules = [f"ip daddr {GATEWAY_ADDRESS} tcp dport {port} {to_proxy}" for port in host_ports]
    rules.append(f"ip daddr {GATEWAY_ADDRESS} accept")
    if access.judges_names or access.policy.rules:
        rules.append(_rule("ip daddr", access.direct, "goto transformed"))
    if access.judges_names:
        rules.append(f"meta l4proto {{ tcp, udp }} th dport {DNS_PORT} redirect")
        rules.append(f"meta l4proto tcp {to_proxy}")
    return "\n".join(rules)


def _openings(walls: Walls) -> str:
    rules = [
        f"ip daddr {address} meta l4proto {{ tcp, udp }} th dport {port} accept"
        for address, port in walls.open_endpoints
    ]
    return "\n".join([*rules, _rule("ip daddr", walls.open_ranges, "accept")])


def _rule(field: str, addresses: Addresses, verdict: str) -> str:
    """nftables has no empty set, so that gives no rule."""
    elements = ", ".join(f"{address_text(first)}-{address_text(end - 1)}" for first, end in addresses)
    return f"{field} {{ {elements} }} {verdict}" if elements else ""


def _over(per_second: int) -> str:
    return f"limit rate over {per_second}/second burst {2 * per_second} packets"
