"""Tell a guest at once about the connections that a new policy has stopped.

The firewall answers the guest's next packet with a reset, but a guest that is only receiving never sends one. A stray
SYN makes it (RFC 5961's challenge ACK), with no need for us to know any sequence number.
"""

import socket
import struct

from pyroute2 import NFCTSocket

from agentenv.net.matching import Addresses
from agentenv.net.slot import GUEST_ADDRESS, GUEST_MAC, TAP_NAME, inside, sysctl

_ETH_P_IP = 0x0800
_SYN = 0x02


def prod_connections_to(stopped: Addresses, net_fd: int) -> None:
    """Blocks."""
    with inside(net_fd):  # Listing even no connections walks the whole host's table.
        if not stopped or int(sysctl("netfilter/nf_conntrack_count").read_text()) == 0:
            return
    guest = (TAP_NAME, _ETH_P_IP, 0, 0, bytes.fromhex(GUEST_MAC.replace(":", "")))
    with inside(net_fd), NFCTSocket() as table, socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        for entry in table.dump():
            flow = entry.get("CTA_TUPLE_ORIG")
            addresses, ports = flow.get("CTA_TUPLE_IP"), flow.get("CTA_TUPLE_PROTO")
            if ports.get("CTA_PROTO_NUM") != socket.IPPROTO_TCP or addresses.get("CTA_IP_V4_SRC") != GUEST_ADDRESS:
                continue
            if (remote := addresses.get("CTA_IP_V4_DST")) in stopped:
                tap.sendto(_syn(remote, ports.get("CTA_PROTO_DST_PORT"), ports.get("CTA_PROTO_SRC_PORT")), guest)


def _syn(remote: str, remote_port: int, guest_port: int) -> bytes:
    addresses = socket.inet_aton(remote) + socket.inet_aton(GUEST_ADDRESS)
    tcp = struct.pack("!HH8xBB6x", remote_port, guest_port, 5 << 4, _SYN)
    pseudo_header = addresses + struct.pack("!HH", socket.IPPROTO_TCP, len(tcp))
    ip = struct.pack("!BxH4xBB2x8s", 0x45, 20 + len(tcp), 64, socket.IPPROTO_TCP, addresses)
    return ip[:10] + _checksum(ip) + ip[12:] + tcp[:16] + _checksum(pseudo_header + tcp) + tcp[18:]


def _checksum(data: bytes) -> bytes:
    return (-int.from_bytes(data) % 0xFFFF).to_bytes(2)  # A ones' complement sum is a remainder by 0xFFFF.
